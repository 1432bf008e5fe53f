//! Errors that say what was being done, and to which path.

use std::io;
use std::path::Path;

pub trait Context<T> {
    /// Words an error as "cannot VERB PATH: cause", and keeps its kind.
    fn cannot(self, verb: &str, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, verb: &str, path: &Path) -> io::Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            io::Error::new(cause.kind(), format!("cannot {verb} {}: {cause}", path.display()))
        })
    }
}

/// For a step that may be repeated: an error of this kind means that it was done before.
pub fn done_if(kind: io::ErrorKind, result: Result<(), impl Into<io::Error>>) -> io::Result<()> {
    result.map_err(Into::into).or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
