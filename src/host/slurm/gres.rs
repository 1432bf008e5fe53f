//! Generic resources, as `sinfo` and `squeue` write them. Pure.

use std::collections::BTreeMap;

/// Counted as one of them. No generic resource can have this name.
pub(super) const MEMORY: &str = "memory (MiB)";

/// The name and count of each of `gpu:a100:4(S:0,1),gres/nic=2,gres:bandwidth:1K`. One that has a type comes
/// with it and without.
pub(super) fn parse(list: &str) -> impl Iterator<Item = (String, u64)> {
    let without_sockets: String = list.split(['(', ')']).step_by(2).collect();
    let mut found = Vec::new();
    for item in without_sockets.split(',').filter(|item| !item.is_empty()) {
        let mut words: Vec<_> =
            item.split([':', '=', '/']).filter(|word| !["gres", "no_consume"].contains(word)).collect();
        let count = words[1.min(words.len())..].last().and_then(|word| binary_count(word));
        words.truncate(words.len() - usize::from(count.is_some()));
        found.extend((1..=words.len()).map(|length| (words[..length].join(":"), count.unwrap_or(1))));
    }
    found.into_iter()
}

/// `2K` is 2048. A type may begin with a digit too, such as `1g.5gb`.
fn binary_count(word: &str) -> Option<u64> {
    let is_count = word.trim_end_matches(['K', 'M', 'G', 'T', 'P']).parse::<u64>().is_ok();
    parse_size::Config::new().with_binary().parse_size(word).ok().filter(|_| is_count)
}

/// A node may have several types of one resource.
pub(super) fn totals(list: &str) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    parse(list).for_each(|(name, count)| *totals.entry(name).or_default() += count);
    totals
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generic_resources_are_read_as_every_release_writes_them() {
        let read = |list| Vec::from_iter(totals(list).iter().map(|(name, count)| format!("{name}={count}")));
        assert_eq!(
            read("gpu:a100:4(S:0,1),gpu:1g.5gb:2,disk:no_consume:1K"),
            ["disk=1024", "gpu=6", "gpu:1g.5gb=2", "gpu:a100=4"]
        );
        assert_eq!(["gres:gpu:2", "gres/gpu:2", "gres/gpu=2"].map(read), [["gpu=2"]; 3]);
        assert_eq!(read("gres:gpu:a100,gres/nic"), ["gpu=1", "gpu:a100=1", "nic=1"]);
    }
}
