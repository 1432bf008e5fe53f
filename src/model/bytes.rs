//! Amounts of storage.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

/// A number of bytes. Arithmetic saturates, so an absurd request stays absurd instead of wrapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const ZERO: Self = Self(0);
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The size of each of `parts` equal parts that together are at least this large.
    pub fn split(self, parts: u64) -> Self {
        Self(self.0.div_ceil(parts.max(1)))
    }

    /// How many pieces of size `piece` fit.
    pub fn holds(self, piece: Self) -> u64 {
        self.0.checked_div(piece.0).unwrap_or(u64::MAX)
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Bytes {
    type Output = Self;
    fn mul(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// In binary units, to two decimals at most: `10GiB`, `1.5TiB`.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let amount = format!("{:.2}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        write!(f, "{}{}", amount.trim_end_matches('0').trim_end_matches('.'), UNITS[power as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_directives_spell_them() {
        let shown = [0, 1000, 10 << 30, 3 << 39, u64::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0B", "1000B", "10GiB", "1.5TiB", "16EiB"]);
    }

    #[test]
    fn parts_are_rounded_up() {
        assert_eq!(Bytes(10).split(3), Bytes(4));
    }
}
