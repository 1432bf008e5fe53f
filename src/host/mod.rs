//! The schedulers' adapters, and the C ABI. An adapter reports facts to the runtime and carries out its decisions.

mod abi;
mod c_text;
pub mod flux;
pub mod launch;
pub mod log;
pub mod slurm;
