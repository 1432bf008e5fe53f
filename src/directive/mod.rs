//! `#DW` directives: finding them, judging them, and what they mean. Pure.

mod meaning;

pub use meaning::{Command, Directive, Location};
