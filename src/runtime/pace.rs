//! Makes a busy engine take its inputs in batches. Pure.
//!
//! A turn costs about as much for one input as for fifty, so an engine that turned for each would
//! take a whole core from the broker for as long as a burst of jobs lasted.

use std::time::{Duration, Instant};

/// Each turn earns a rest this many times as long.
const REST: u32 = 20;
/// So much rest may be owed before any is taken, so a lone job never waits.
const CREDIT: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_millis(100);

pub(super) struct Pace {
    /// When all the rest that is owed would be over.
    rested: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { rested: now }
    }

    pub fn note_turn(&mut self, began: Instant, ended: Instant) {
        let owed = self.rested.saturating_duration_since(ended) + (ended - began) * REST;
        self.rested = ended + owed.min(CREDIT + LONGEST_REST);
    }

    /// How much longer inputs should gather before the next turn.
    pub fn rest(&self, now: Instant) -> Duration {
        self.rested.saturating_duration_since(now + CREDIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rest_after(turns: u32, each: Duration) -> Duration {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        for _ in 0..turns {
            let began = now + pace.rest(now);
            now = began + each;
            pace.note_turn(began, now);
        }
        pace.rest(now)
    }

    #[test]
    fn only_a_run_of_turns_earns_a_rest_and_never_a_long_one() {
        let millisecond = Duration::from_millis(1);
        assert_eq!(rest_after(20, millisecond), Duration::ZERO);
        assert_eq!(rest_after(100, millisecond), millisecond * (REST - 1));
        assert_eq!(rest_after(3, Duration::from_secs(5)), LONGEST_REST);
    }
}
