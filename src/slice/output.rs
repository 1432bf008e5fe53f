//! Telling of a failure where a batch job's owner will look.

use std::fmt::Display;

use crate::copy::End;
use crate::directive::printable;
use crate::model::OutputFile;

/// The process must be the owner's. `global_roots` do not apply, since the scheduler opens this very file for them.
/// The scheduler and `warren why` have the failure too, so nothing is lost if the file cannot be written.
pub fn tell(OutputFile { job, paths }: &OutputFile, failure: impl Display) {
    let line = format!(
        "warren: job {job}: {}; `warren why {job}` says what to do\n",
        printable(&failure.to_string())
    );
    let append =
        |path: &String, may_create| End::Global { path: path.clone(), roots: None }.append(&line, may_create);
    let _ =
        [false, true].into_iter().any(|may_create| paths.iter().any(|path| append(path, may_create).is_ok()));
}
