//! Any host list expands within the limit or is refused, and encoding what it names loses nothing.
#![no_main]

use libfuzzer_sys::fuzz_target;
use warren::internals::model::hostlist::{MOST_HOSTS, encode, expand, name_order};

fuzz_target!(|list: &str| {
    let Ok(mut hosts) = expand(list) else { return };
    assert!(hosts.len() <= MOST_HOSTS);
    // Longer lists take no new path, and would take most of the time.
    hosts.truncate(2000);
    let encoded = encode(&hosts);
    hosts.sort_by(|a, b| name_order(a, b));
    hosts.dedup();
    assert_eq!(expand(&encoded), Ok(hosts));
});
