//! Safe wrappers around the operating system.

pub mod context;
pub mod credentials;
pub mod daemon;
pub mod loop_device;
pub mod mount;
pub mod munge;
pub mod nvme;
