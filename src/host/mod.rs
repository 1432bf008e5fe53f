//! The schedulers, and the C ABI. Hosts translate and decide nothing.

mod abi;
pub mod flux;
mod log;
pub mod slurm;
pub mod wire;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use log::to_standard_error;

/// Every entry from C goes through this, so that a panic stops here. The error is its message.
fn guard<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let message = format!("a bug in Warren: {}", text.unwrap_or("panic"));
        tracing::error!("{message}");
        message
    })
}

/// The user that the scheduler runs as.
fn operator() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(super::guard(|| panic!("index {}", 7)), Err::<(), _>("a bug in Warren: index 7".into()));
    }
}
