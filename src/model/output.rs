//! Where a batch job's owner looks for its errors.

use serde::{Deserialize, Serialize};

/// The file that takes a job's standard error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputFile {
    /// The job's label.
    pub job: String,
    /// Absolute. Flux spells an id by the user's locale, so it is the first of these that exists, or else the first.
    pub paths: Vec<String>,
}
