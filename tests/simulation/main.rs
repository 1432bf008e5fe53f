//! The real engine and its store, on a virtual clock, between a model back end and a model scheduler.

#![allow(clippy::unwrap_used)]

/// Fails unless a text holds each of some phrases.
macro_rules! assert_says {
    ($text:expr, $($phrase:expr),+) => {{
        let text = $text.to_string();
        $(assert!(text.contains($phrase), "{text:?} does not say {:?}", $phrase);)+
    }};
}

mod administration;
mod chaos;
mod clean_up;
mod copy_out;
mod deadlines;
mod deep_queue;
mod lifetimes;
mod lost_records;
mod model;
mod records;
mod recovery;
mod requeues;
mod staging;
