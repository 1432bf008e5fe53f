//! The rules of `docs/placement.md`, tried on the real planner.

#![allow(clippy::unwrap_used)]

mod affinity;
mod csi;
mod health;
mod interleavings;
mod layout;
mod limits;
mod one_job;
mod queues;
mod random;
mod readers;
mod script;
#[path = "../support/site.rs"]
mod site;
mod space;
mod staging;
mod volume_queue;
