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

pub use audit::mentions;
pub use flow::StateFault;
pub use network::Delivery;

pub use queue::{JobState, Script};
pub use world::{OPERATOR, OWNER, World};

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
