//! The table of Flux's functions, looked up once in whichever Flux program loaded the library.

use std::ffi::{c_int, c_void};

use once_cell::sync::OnceCell;

use crate::host::c_text::c_string;

#[allow(non_camel_case_types)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/flux_api.rs"));
}
pub(super) use generated::*;

const SLOTS: usize = size_of::<warren_flux_table>() / size_of::<*mut c_void>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Program {
    JobManager,
    Shell,
    /// The command, once it has loaded Flux's library.
    Client,
}

/// The first flux-core, as 0.N, with both `resource.journal` and `exec.max-start-delay-percent`.
const OLDEST: c_int = 74;

#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("Warren works with flux-core 0.{OLDEST} and later 0.x releases, and this is {0}.{1}.{2}")]
    Version(c_int, c_int, c_int),
    #[error("Warren works with flux-core 0.{OLDEST} and later 0.x releases, and this one has no {0}")]
    Function(String),
}

/// With the first function that is missing.
static TABLE: OnceCell<(Program, warren_flux_table, Option<String>)> = OnceCell::new();

/// Which program this is. Nothing but a refusal may follow unless [`check`] passes.
pub(super) fn load() -> Program {
    TABLE.get_or_init(look_up).0
}

pub(super) fn check() -> Result<(), Unsupported> {
    let (program, table, missing) = TABLE.get_or_init(look_up);
    if let (Program::JobManager, Some(version)) = (program, table.flux_core_version) {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: it stores one integer through each pointer.
        unsafe { version(&raw mut major, &raw mut minor, &raw mut patch) };
        if major != 0 || minor < OLDEST {
            return Err(Unsupported::Version(major, minor, patch));
        }
    }
    missing.clone().map_or(Ok(()), |name| Err(Unsupported::Function(name)))
}

fn look_up() -> (Program, warren_flux_table, Option<String>) {
    // SAFETY: the name is a C string, and the result is only stored.
    let find = |name: &str| unsafe { libc::dlsym(libc::RTLD_DEFAULT, c_string(name).as_ptr()) };
    let (program, foreign): (_, &[&str]) = match () {
        () if !find("flux_plugin_get_shell").is_null() => (Program::Shell, &["jobtap"]),
        () if !find("flux_jobtap_get_flux").is_null() => (Program::JobManager, &["shell"]),
        () => (Program::Client, &["jobtap", "shell"]),
    };
    let (mut slots, mut missing) = ([std::ptr::null_mut(); SLOTS], None);
    for (slot, name) in slots.iter_mut().zip(String::from_utf8_lossy(WARREN_FLUX_NAMES).split(' ')) {
        *slot = find(name);
        if slot.is_null() && !foreign.iter().any(|part| name.contains(part)) {
            missing.get_or_insert(name.into());
        }
    }
    // SAFETY: api.h makes the table and the names from one list, so each slot is an optional pointer to
    // the function of that name, and a test checks the signatures against Flux's headers.
    (program, unsafe { std::mem::transmute::<[*mut c_void; SLOTS], warren_flux_table>(slots) }, missing)
}

pub(super) fn table() -> Option<&'static warren_flux_table> {
    TABLE.get().map(|(_, table, _)| table)
}

/// Calls a function in the table.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ($crate::host::flux::table::table().and_then(|table| table.$function).expect("looked up at load"))($($argument),*)
    };
}
pub(super) use call;
