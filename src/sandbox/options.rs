//! What kind of sandbox was asked for.

use std::path::PathBuf;

use crate::model::{Bytes, Scheduler};

pub struct Options {
    pub scheduler: Scheduler,
    /// Whether each node is a host of its own.
    pub hosts: bool,
    pub rabbits: u32,
    pub nodes_per_rabbit: u32,
    /// Of each node.
    pub cores: u32,
    /// Of each rabbit, or of each node's disk.
    pub capacity: Option<Bytes>,
    pub config: Option<PathBuf>,
    pub dir: Option<PathBuf>,
}
