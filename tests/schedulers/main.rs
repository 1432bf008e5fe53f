//! End to end: real Flux and real Slurm, in `warren sandbox`, on both back ends.

#![allow(clippy::unwrap_used)]

#[path = "../support/dws/mod.rs"]
pub mod cluster;
#[path = "../support/manual.rs"]
mod manual;

/// Makes a test of each scenario for each of these set-ups.
macro_rules! on {
    ($setups:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario $setups);)+ };
    (@each $scenario:ident [$($setup:ident),+]) => {
        mod $scenario {$(
            #[test]
            fn $setup() {
                super::$scenario(crate::sandbox::Setup::$setup());
            }
        )+}
    };
}

mod affinity;
mod busy_machine;
mod commands;
mod faults;
mod flux;
mod job;
mod long_queue;
mod recovery;
mod sandbox;
mod slurm;
mod storage;
