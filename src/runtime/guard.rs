//! Stopping a panic before it reaches the scheduler.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a bug in Warren: {0}")]
pub struct Bug(String);

/// Every entry from C and every thread of the runtime goes through this.
pub fn guard<T>(work: impl FnOnce() -> T) -> Result<T, Bug> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let bug = Bug(text.unwrap_or("panic").into());
        tracing::error!("{bug}");
        bug
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(guard(|| panic!("index {}", 7)), Err::<(), _>(Bug("index 7".into())));
    }
}
