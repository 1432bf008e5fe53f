//! Safe wrappers around the operating system.

pub mod accounts;
pub mod context;
pub mod credentials;
pub mod daemon;
pub mod heap;
pub mod loop_device;
pub mod mount;
pub mod mount_view;
pub mod munge;
pub mod nvme;
