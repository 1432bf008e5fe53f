//! Everything around the runtime, on a virtual clock.

mod audit;
mod flow;
mod hosts;
mod network;
mod process;
mod queue;
mod scenario;
mod storage;
mod world;

use std::time::Duration;

pub use audit::tells;
pub use flow::Mishap;
pub use network::Fate;

pub use queue::{Life, Script};
pub use world::{OPERATOR, OWNER, World};

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
