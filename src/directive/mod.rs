//! `#DW` directives: finding them, checking them, and what they mean. Pure.
//!
//! A [`Source`] is what a job said, [`Rules::validate`] turns it into [`Directive`]s or a refusal, and
//! `docs/directives.md` is the reference.

mod advice;
mod arguments;
mod cautions;
mod datawarp;
mod diagnostic;
mod header;
mod meaning;
mod options;
mod pattern;
mod references;
mod rules;
mod source;
mod statement;
mod symbols;
mod text;
mod validate;
mod volumes;

pub use cautions::Accepted;
pub use datawarp::ModernHeader;
pub use diagnostic::{Diagnostic, Excerpt, Refusal, Severity};
pub use meaning::{Command, Crossing, Directive, Location};
pub use options::{is_array, node_count};
pub use pattern::Pattern;
pub use rules::{ArgumentRule, CommandRule, Rules, ValueRule};
pub use source::{Source, script_warnings};
pub use symbols::Symbols;
pub use text::{clipped, lines, printable};
pub use validate::Review;
#[cfg(feature = "internals")]
pub use {source::MOST_BYTES, statement::MOST_DIRECTIVES};
