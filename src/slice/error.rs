//! Why work on a job's slices failed.

use std::io;

#[derive(Debug)]
pub struct StateError {
    pub directive: Option<usize>,
    pub cause: io::Error,
}

impl<E: Into<io::Error>> From<E> for StateError {
    fn from(cause: E) -> Self {
        Self { directive: None, cause: cause.into() }
    }
}

pub fn in_directive(directive: usize) -> impl Fn(io::Error) -> StateError {
    move |cause| StateError { directive: Some(directive), cause }
}
