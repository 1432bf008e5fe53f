//! The exports of `include/warren.h`, and the Lua module's entry point.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;

use super::c_text::{c_string, text};
use super::{log, slurm};
use crate::config::Config;
use crate::directive::{Rules, Source};
use crate::runtime::admission::Rejection;
use crate::runtime::guard;

const OK: c_int = 0;
const NO: c_int = 1;
const USAGE: c_int = 2;
const INTERNAL: c_int = 3;

#[unsafe(no_mangle)]
extern "C" fn warren_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// # Safety
/// The pointers are as `warren.h` describes them.
#[unsafe(no_mangle)]
unsafe extern "C" fn warren_call(
    operation: *const c_char,
    count: usize,
    arguments: *const *const c_char,
    reply: *mut *mut c_char,
) -> c_int {
    let outcome = guard(|| {
        let count = if arguments.is_null() { 0 } else { count };
        // SAFETY: the caller gives `count` pointers, and each, like `operation`, is NULL or a C string.
        let (operation, arguments) =
            unsafe { (text(operation), (0..count).map(|at| text(*arguments.add(at))).collect::<Vec<_>>()) };
        perform(&operation, &arguments.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    });
    let (status, text) = match outcome {
        Ok(Some(Ok(text))) => (OK, text),
        Ok(Some(Err(error))) => (NO, error.to_string()),
        Ok(None) => (USAGE, "unknown operation or wrong arguments; see docs/c-abi.md".into()),
        Err(bug) => (INTERNAL, bug.to_string()),
    };
    if !reply.is_null() {
        // SAFETY: the caller gives a place for one pointer.
        unsafe { *reply = c_string(&text).into_raw() };
    }
    status
}

/// # Safety
/// `reply` is NULL, or came from [`warren_call`] and has not been freed.
#[unsafe(no_mangle)]
unsafe extern "C" fn warren_free(reply: *mut c_char) {
    if !reply.is_null() {
        // SAFETY: it came from `CString::into_raw`.
        drop(unsafe { CString::from_raw(reply) });
    }
}

/// A cdylib exports only what Rust defines, so this forwards to `lua_shim.c`.
///
/// # Safety
/// `lua` is a live Lua state.
#[unsafe(no_mangle)]
unsafe extern "C" fn luaopen_warren(lua: *mut c_void) -> c_int {
    unsafe extern "C" {
        fn warren_open_lua_module(lua: *mut c_void) -> c_int;
    }
    // SAFETY: the state is live, and this frame has nothing to drop should Lua jump over it.
    unsafe { warren_open_lua_module(lua) }
}

/// `None` is wrong usage.
fn perform(operation: &str, arguments: &[&str]) -> Option<anyhow::Result<String>> {
    match (operation, arguments) {
        ("check", [script, attribute, config]) => Some(check(script, attribute, config)),
        ("log", []) => Some(Ok(log::take().into_iter().map(|(_, line)| line + "\n").collect())),
        _ => {
            log::to_queue();
            slurm::perform(operation.strip_prefix("slurm.")?, arguments)
        }
    }
}

/// The job's directives as DWS is sent them, one a line.
fn check(script: &str, attribute: &str, config: &str) -> anyhow::Result<String> {
    let rules = match config {
        "" => Rules::default(),
        path => Config::load(Path::new(path))?.rules()?,
    };
    let source = Source::of_job(Some(script), &[attribute.into()]).unwrap_or_default();
    let directives = rules.validate(&source).map_err(Rejection::Directives)?;
    Ok(directives.iter().map(|directive| format!("{}\n", directive.text())).collect())
}
