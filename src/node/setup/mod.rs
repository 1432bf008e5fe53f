//! The steps of the manual that are taken on each host, checked on this one for `warren doctor`.
//!
//! A scheduler or a systemd that does not answer shows nothing about these steps, so it is no finding here.

mod files;
pub mod flux;
mod mistake;
pub mod slurm;
