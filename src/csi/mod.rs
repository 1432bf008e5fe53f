//! A client of CSI 1.x drivers, for root on a compute node.
//!
//! Every operation of a [`Pool`] blocks, and can be cut short and done again. Each runs in a child,
//! `warren work csi`, which alone reads the secrets and speaks gRPC. The child holds the volume's lock until it
//! ends, and outlives its parent, so a node has one call in flight for a volume even across restarts.

mod controller;
mod driver;
mod error;
mod holding;
mod lock;
pub mod messages;
mod node;
mod pool;
mod secrets;
mod volume;
mod work;

pub use error::Error;
#[cfg(feature = "internals")]
pub use error::Refusal;
pub use pool::Pool;
pub use volume::{Handle, Name, Plugin, Wanted};
pub use work::work;
