//! Text on its way to and from C.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char};

/// # Safety
/// `pointer` is NULL or a C string that outlives the result.
pub(super) unsafe fn text<'a>(pointer: *const c_char) -> Cow<'a, str> {
    // SAFETY: as the caller promises.
    if pointer.is_null() { "".into() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy() }
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}
