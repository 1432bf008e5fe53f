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

impl OutputFile {
    /// Stands in a path for the name of the job's first node. No path can hold it otherwise.
    pub const FIRST_NODE: &str = "\0";

    pub fn on(&self, first_node: &str) -> Self {
        let paths = self.paths.iter().map(|path| path.replace(Self::FIRST_NODE, first_node));
        Self { job: self.job.clone(), paths: paths.collect() }
    }
}
