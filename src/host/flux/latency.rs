//! How long the plugin holds the job manager's thread, for `flux jobtap query`.

use std::time::Duration;

use serde_json::{Value, json};

const BUCKET: Duration = Duration::from_micros(50);
const BUCKETS: usize = 200;

pub(super) struct Latencies {
    /// The last bucket takes everything longer.
    counts: [u64; BUCKETS],
    longest: Duration,
    total: Duration,
}

impl Default for Latencies {
    fn default() -> Self {
        Self { counts: [0; BUCKETS], longest: Duration::ZERO, total: Duration::ZERO }
    }
}

impl Latencies {
    pub fn record(&mut self, elapsed: Duration) {
        self.counts[((elapsed.as_micros() / BUCKET.as_micros()) as usize).min(BUCKETS - 1)] += 1;
        self.longest = self.longest.max(elapsed);
        self.total += elapsed;
    }

    /// The percentile is rounded up to its bucket's end.
    pub fn summary(&self) -> Value {
        let calls: u64 = self.counts.iter().sum();
        let mut seen = 0;
        let bucket = self.counts[..BUCKETS - 1].iter().position(|count| {
            seen += count;
            seen * 100 >= calls * 99
        });
        let p99 = bucket.map_or(self.longest, |bucket| BUCKET * (bucket as u32 + 1));
        let [p99, longest, total] = [p99, self.longest, self.total].map(|span| span.as_micros() as u64);
        json!({ "calls": calls, "p99": p99, "longest": longest, "total": total })
    }
}
