//! MUNGE credentials. The library is loaded at run time, since not every host has it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;
use once_cell::sync::OnceCell;

const OPTION_SOCKET: c_int = 8;
const OPTION_UID_RESTRICTION: c_int = 9;

#[derive(Debug, thiserror::Error)]
pub enum MungeError {
    #[error("cannot load MUNGE's library: {0}")]
    Library(#[from] libloading::Error),
    #[error("MUNGE takes no text that holds a NUL")]
    Nul(#[from] std::ffi::NulError),
    #[error("MUNGE failed: {0}")]
    Failed(String),
}

type Context = *mut c_void;
type Set = unsafe extern "C" fn(Context, c_int, ...) -> c_int;
type Encode = unsafe extern "C" fn(*mut *mut c_char, Context, *const c_char, c_int) -> c_int;
type Decode =
    unsafe extern "C" fn(*const c_char, Context, *mut *mut c_char, *mut c_int, *mut u32, *mut u32) -> c_int;

/// A credential that only the user `reader` can decode.
pub fn encode(socket: Option<&str>, reader: u32, payload: &str) -> Result<String, MungeError> {
    let length = c_int::try_from(payload.len()).unwrap_or(c_int::MAX);
    call(socket, |library, context, result| {
        // SAFETY: the types are those of munge.h, and the payload is at least `length` bytes long.
        unsafe {
            Ok(match library.get::<Set>(b"munge_ctx_set")?(context, OPTION_UID_RESTRICTION, reader) {
                0 => {
                    library.get::<Encode>(b"munge_encode")?(result, context, payload.as_ptr().cast(), length)
                }
                status => status,
            })
        }
    })
}

/// The uid that made a credential, and its payload.
pub fn decode(socket: Option<&str>, credential: &str) -> Result<(u32, String), MungeError> {
    let (credential, mut length, mut uid) = (CString::new(credential)?, 0, u32::MAX);
    let payload = call(socket, |library, context, result| {
        // SAFETY: the type is that of munge.h, and the gid is optional.
        unsafe {
            let decode = library.get::<Decode>(b"munge_decode")?;
            Ok(decode(credential.as_ptr(), context, result, &raw mut length, &raw mut uid, ptr::null_mut()))
        }
    })?;
    Ok((uid, payload))
}

/// `work` gives MUNGE's status, and may store a C string from `malloc`, which is the result.
fn call(
    socket: Option<&str>,
    work: impl FnOnce(&Library, Context, *mut *mut c_char) -> Result<c_int, libloading::Error>,
) -> Result<String, MungeError> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    let socket = socket.map(CString::new).transpose()?;
    // SAFETY: the library has no initialisers, and the types are those of munge.h. The context is used only if
    // it was made, MUNGE ends every payload with a NUL, and the texts are copied before they are freed.
    unsafe {
        let library = LIBRARY.get_or_try_init(|| Library::new("libmunge.so.2"))?;
        let set = library.get::<Set>(b"munge_ctx_set")?;
        let describe =
            library.get::<unsafe extern "C" fn(Context) -> *const c_char>(b"munge_ctx_strerror")?;
        let destroy = library.get::<unsafe extern "C" fn(Context)>(b"munge_ctx_destroy")?;
        let context = library.get::<unsafe extern "C" fn() -> Context>(b"munge_ctx_create")?();
        if context.is_null() {
            return Err(MungeError::Failed("out of memory".into()));
        }
        let text = |text: *const c_char| match text.is_null() {
            true => String::new(),
            false => CStr::from_ptr(text).to_string_lossy().into_owned(),
        };
        let mut result = ptr::null_mut();
        let status = match socket.map_or(0, |socket| set(context, OPTION_SOCKET, socket.as_ptr())) {
            0 => work(library, context, &raw mut result),
            status => Ok(status),
        };
        let (payload, failure) = (text(result), text(describe(context)));
        libc::free(result.cast());
        destroy(context);
        if status? == 0 { Ok(payload) } else { Err(MungeError::Failed(failure)) }
    }
}
