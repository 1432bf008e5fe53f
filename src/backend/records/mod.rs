//! What the local and nodes back ends share: a small, strict DWS in a database.
//!
//! An order only changes a record (`orders`, `transitions`). Each back end then has the work done in its own way.

mod connections;
mod copies;
mod orders;
mod record;
mod store;
pub(super) mod transitions;
mod variables;
mod view;
mod volumes;
mod watcher;

pub(super) use connections::{Records, locked};
pub(super) use orders::{Storage, apply};
pub(super) use record::{CsiVolume, JobNode, Outcome, Unfinished, Use, VolumeRecord, WorkflowRecord};
pub(super) use store::{FORMAT_1, Revisions, Store, StoreError, Stored, Tables};
pub(super) use variables::{data_location, variables};
pub(super) use view::{View, observe};
pub(super) use volumes::note_usage;
pub(super) use watcher::Watcher;
