//! The table of Flux's functions, looked up once in whichever Flux program loaded the library.

use std::ffi::c_void;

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

static TABLE: OnceCell<(Program, warren_flux_table)> = OnceCell::new();

/// Which program this is. The error names a function that it lacks.
pub(super) fn load() -> Result<Program, String> {
    TABLE.get_or_try_init(look_up).map(|(program, _)| *program)
}

fn look_up() -> Result<(Program, warren_flux_table), String> {
    // SAFETY: the name is a C string, and the result is only stored.
    let find = |name: &str| unsafe { libc::dlsym(libc::RTLD_DEFAULT, c_string(name).as_ptr()) };
    let (program, foreign): (_, &[&str]) = match () {
        () if !find("flux_plugin_get_shell").is_null() => (Program::Shell, &["jobtap"]),
        () if !find("flux_jobtap_get_flux").is_null() => (Program::JobManager, &["shell"]),
        () => (Program::Client, &["jobtap", "shell"]),
    };
    let names = String::from_utf8_lossy(WARREN_FLUX_NAMES);
    let mut slots = [std::ptr::null_mut(); SLOTS];
    for (slot, name) in slots
        .iter_mut()
        .zip(names.split(' '))
        .filter(|(_, name)| !foreign.iter().any(|part| name.contains(part)))
    {
        *slot = find(name);
        if slot.is_null() {
            return Err(format!("this Flux has no {name}; Warren needs flux-core 0.70 or later"));
        }
    }
    // SAFETY: api.h makes the table and the names from one list, so each slot is an optional pointer to
    // the function of that name, and a test checks the signatures against Flux's headers.
    Ok((program, unsafe { std::mem::transmute::<[*mut c_void; SLOTS], warren_flux_table>(slots) }))
}

pub(super) fn table() -> Option<&'static warren_flux_table> {
    TABLE.get().map(|(_, table)| table)
}

/// Calls a function in the table.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ($crate::host::flux::table::table().and_then(|table| table.$function).expect("looked up at load"))($($argument),*)
    };
}
pub(super) use call;
