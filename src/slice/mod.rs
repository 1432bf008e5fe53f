//! The one way to make a slice, to mount it and to copy it, for the local back end's workers and for the agent.

mod copier;
mod copies;
mod directory;
mod error;
mod image;
mod output;
mod slices;
mod volume;

pub use copier::{copy_as_user, supervise};
pub use copies::{Copies, Place, Transfer};
pub use directory::{is_plain, make_directory, make_directory_for, make_own_directory, remove_entry};
pub use error::{StateError, in_directive};
pub use image::{OVERHEAD, Space};
pub use output::tell;
pub use slices::{Locked, Slices, Staged, backing, is_published, unpublish};
pub use volume::{Volume, plain};
