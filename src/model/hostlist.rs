//! Host lists as Flux and Slurm write them: `compute[0-3,7],login1`.

use std::cmp::Ordering;
use std::fmt::Write;

/// The most names that one list may expand to.
pub const MOST_HOSTS: usize = 1 << 18;
/// DNS's limit on a name, which with [`MOST_HOSTS`] bounds the memory that an expansion takes.
const LONGEST_NAME: usize = 253;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    #[error("unbalanced brackets in a host list; write one like node[1-4,7]")]
    Brackets,
    #[error("{0:?} in a host list is not a number or a rising range such as 1-4")]
    Range(String),
    #[error("a host list names more than {MOST_HOSTS} hosts")]
    TooMany,
    #[error("a host name is longer than {LONGEST_NAME} bytes")]
    TooLong,
}

/// Every name in `list`, in the order written.
pub fn expand(list: &str) -> Result<Vec<String>, HostlistError> {
    let mut inside = false;
    let is_separator = |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    let mut hosts = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        hosts.append(&mut expand_pattern(pattern, MOST_HOSTS - hosts.len())?);
    }
    Ok(hosts)
}

/// Slurm allows several bracket groups in one name, as in `rack[1-2]n[1-4]`.
fn expand_pattern(mut rest: &str, room: usize) -> Result<Vec<String>, HostlistError> {
    let mut pieces = Vec::new();
    let (mut count, mut length) = (1, 0);
    while !rest.is_empty() {
        let (literal, group) =
            rest.split_once('[').map_or((rest, None), |(literal, tail)| (literal, Some(tail)));
        if literal.contains(']') {
            return Err(HostlistError::Brackets);
        }
        let (numbers, tail) = match group {
            Some(group) => {
                let (ranges, tail) = group.split_once(']').ok_or(HostlistError::Brackets)?;
                (expand_ranges(ranges, room / count)?, tail)
            }
            None if room == 0 => return Err(HostlistError::TooMany),
            None => (vec![String::new()], ""),
        };
        count *= numbers.len();
        length += literal.len() + numbers.iter().map(String::len).max().unwrap_or(0);
        if length > LONGEST_NAME {
            return Err(HostlistError::TooLong);
        }
        pieces.push((literal, numbers));
        rest = tail;
    }
    // A name's place in the list is a number whose digits choose from the groups, the last changing fastest.
    let name = |place: usize| {
        let (mut name, mut stride) = (String::with_capacity(length), count);
        for (literal, numbers) in &pieces {
            stride /= numbers.len();
            name.extend([*literal, &numbers[place / stride % numbers.len()]]);
        }
        name
    };
    Ok((0..count).map(name).collect())
}

fn expand_ranges(ranges: &str, room: usize) -> Result<Vec<String>, HostlistError> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = number(first).zip(number(last)).filter(|(low, high)| low <= high);
        let (low, high) = bounds.ok_or_else(|| HostlistError::Range(range.chars().take(40).collect()))?;
        if high - low >= (room - numbers.len()) as u64 {
            return Err(HostlistError::TooMany);
        }
        numbers.extend((low..=high).map(|n| format!("{n:0width$}", width = first.len())));
    }
    Ok(numbers)
}

fn number(digits: &str) -> Option<u64> {
    (digits.len() <= 18 && digits.bytes().all(|b| b.is_ascii_digit())).then(|| digits.parse().ok()).flatten()
}

/// Splits `compute012` into `compute` and `012`. A tail too long to be a number stays in the prefix.
fn split_number(name: &str) -> (&str, &str) {
    let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    if number(digits).is_some() { (prefix, digits) } else { (name, "") }
}

/// The order in which people list hosts: `rabbit2` before `rabbit10`.
pub fn name_order(a: &str, b: &str) -> Ordering {
    let key = |name| {
        let (prefix, digits) = split_number(name);
        (prefix, digits.len(), digits)
    };
    key(a).cmp(&key(b))
}

/// The shortest list of `hosts`, sorted and without repeats.
pub fn encode<S: AsRef<str>>(hosts: impl IntoIterator<Item = S>) -> String {
    let hosts: Vec<S> = hosts.into_iter().collect();
    let mut parts: Vec<(&str, &str)> = hosts.iter().map(|host| split_number(host.as_ref())).collect();
    parts.sort_unstable_by_key(|&(prefix, digits)| (prefix, digits.len(), digits));
    parts.dedup();
    let families = parts.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty());
    families.map(encode_family).collect::<Vec<_>>().join(",")
}

fn encode_family(family: &[(&str, &str)]) -> String {
    let [(prefix, first), rest @ ..] = family else { return String::new() };
    if rest.is_empty() {
        return format!("{prefix}{first}");
    }
    let mut runs = vec![(*first, *first)];
    for &(_, digits) in rest {
        match runs.last_mut() {
            Some((start, end)) if follows(digits, end, start.len()) => *end = digits,
            _ => runs.push((digits, digits)),
        }
    }
    let mut list = format!("{prefix}[");
    for (start, end) in runs {
        let _ = if start == end { write!(list, "{start},") } else { write!(list, "{start}-{end},") };
    }
    list.pop();
    list + "]"
}

/// Whether a range padded to `width` goes on from `previous` to exactly `digits`.
fn follows(digits: &str, previous: &str, width: usize) -> bool {
    let padded_alike = digits.len() == width || !digits.starts_with('0');
    padded_alike && number(previous).map(|n| n + 1) == number(digits)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_expand_in_the_order_written() {
        assert_eq!(
            expand("c[08-10,3],login b[1-2]-ib").unwrap(),
            ["c08", "c09", "c10", "c3", "login", "b1-ib", "b2-ib"]
        );
        assert_eq!(expand("r[1-2]n[0-1]").unwrap(), ["r1n0", "r1n1", "r2n0", "r2n1"]);
        assert!(expand("").unwrap().is_empty());
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        assert_eq!(expand("c[1-3"), Err(HostlistError::Brackets));
        assert_eq!(expand("c1]"), Err(HostlistError::Brackets));
        assert_eq!(expand("c[3-1]"), Err(HostlistError::Range("3-1".into())));
        assert_eq!(expand("c[0-99999999999]"), Err(HostlistError::TooMany));
        assert_eq!(expand("a[0-999]b[0-999]"), Err(HostlistError::TooMany));
        assert_eq!(expand(&"x".repeat(300)), Err(HostlistError::TooLong));
    }

    #[test]
    fn encoding_sorts_and_folds() {
        assert_eq!(encode(["c10", "c9", "c1", "c9", "login", "c2"]), "c[1-2,9-10],login");
        assert_eq!(encode(["c09", "c10", "c"]), "c,c[09-10]");
        assert_eq!(encode(["c7"]), "c7");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn encoding_keeps_every_name(hosts in prop::collection::btree_set("[ab]{1,2}0{0,2}[0-9]{0,2}", 0..60)) {
            prop_assert_eq!(expand(&encode(&hosts)).unwrap().into_iter().collect::<BTreeSet<_>>(), hosts);
        }
    }
}
