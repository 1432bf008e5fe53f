//! Agents and the runtime may be a release apart, so what they send must keep its meaning.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use warren::internals::agent::protocol::{Request, Response, Task};

/// Whether writing what was read gives every field back, and a field from a later release is passed over.
fn survives<T: Serialize + DeserializeOwned + PartialEq>(line: &str) -> bool {
    let read: T = serde_json::from_str(line).unwrap();
    let later = line.replace(r#""id":"#, r#""later":1,"id":"#);
    serde_json::from_str::<T>(&later).unwrap() == read
        && covers(&serde_json::to_value(read).unwrap(), &serde_json::from_str(line).unwrap())
}

fn covers(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| covers(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| covers(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn the_first_agents_messages_are_still_read_and_written() {
    let (requests, responses) = include_str!("messages-1.jsonl").split_once("\n\n").unwrap();
    requests.lines().for_each(|line| assert!(survives::<Request<Task>>(line), "{line}"));
    responses.lines().for_each(|line| assert!(survives::<Response>(line), "{line}"));
}
