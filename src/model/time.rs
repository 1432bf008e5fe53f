//! Time as a value, so that pure code can be given any clock.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch. Wall time, because deadlines outlive processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Moment(pub u64);

impl Moment {
    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// In UTC, to the second.
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let second = i64::try_from(self.0 / 1000).unwrap_or(i64::MAX);
        jiff::Timestamp::from_second(second).unwrap_or(jiff::Timestamp::MAX).fmt(f)
    }
}

/// Shows a duration in its two largest units: `0.4s`, `12s`, `3m 20s`, `7d`.
pub struct Span(pub Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(u64, &str); 4] = [(86_400, "d"), (3600, "h"), (60, "m"), (1, "s")];
        let seconds = self.0.as_secs();
        match UNITS.windows(2).find(|pair| seconds >= pair[0].0) {
            Some(&[(large, large_unit), (small, small_unit)]) => match seconds % large / small {
                0 => write!(f, "{}{large_unit}", seconds / large),
                rest => write!(f, "{}{large_unit} {rest}{small_unit}", seconds / large),
            },
            _ if seconds >= 10 || self.0.subsec_millis() == 0 => write!(f, "{seconds}s"),
            _ => write!(f, "{:.1}s", self.0.as_secs_f64()),
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration; write one like 90s, 30m, 12h, 7d or inf")]
pub struct DurationError(String);

/// Reads a Flux Standard Duration such as `90`, `1.5m` or `7d`. `inf` gives `None`.
pub fn parse_duration(text: &str) -> Result<Option<Duration>, DurationError> {
    const UNITS: [(&str, f64); 5] = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86_400.0)];
    let text = text.trim();
    if text.parse() == Ok(f64::INFINITY) {
        return Ok(None);
    }
    let (number, scale) = UNITS
        .iter()
        .find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)))
        .unwrap_or((text, 1.0));
    let duration =
        number.parse::<f64>().ok().and_then(|count| Duration::try_from_secs_f64(count * scale).ok());
    duration.map(Some).ok_or_else(|| DurationError(text.into()))
}

/// For where a bare number would be ambiguous, as in a volume's lifetime. It must be finite, and more than nothing.
pub fn parse_duration_with_unit(text: &str) -> Option<Duration> {
    parse_duration(text).ok()?.filter(|length| text.ends_with(['s', 'm', 'h', 'd']) && !length.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flux_durations_are_read() {
        let millis = |text| parse_duration(text).map(|span| span.map(|span| span.as_millis()));
        assert_eq!(millis("90"), Ok(Some(90_000)));
        assert_eq!(millis("1.5m"), Ok(Some(90_000)));
        assert_eq!(millis("20ms"), Ok(Some(20)));
        assert_eq!(millis("inf"), Ok(None));
        for wrong in ["", "-1s", "1w", "nan", "infs", "1e400d"] {
            assert!(millis(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn spans_show_two_units() {
        let shown =
            [400, 2000, 12_300, 200_000, 604_800_000].map(|ms| Span(Duration::from_millis(ms)).to_string());
        assert_eq!(shown, ["0.4s", "2s", "12s", "3m 20s", "7d"]);
    }
}
