//! `warren agent`: root on each node. It makes, mounts, copies and removes, and decides nothing.
//!
//! `server` takes connections, `channel` proves who is on them, and `protocol` is what they carry. `tasks` keeps
//! one task running for each workflow, which `steps` carries out on the node's `disk` and its CSI `drivers`.

pub mod channel;
mod disk;
mod drivers;
pub mod protocol;
mod server;
mod settings;
mod steps;
mod tasks;

pub use server::serve;
pub use settings::Settings;
pub use steps::{staging, view};
