//! The command's way to the job manager's plugin, through the library of the Flux that is on `PATH`.

use std::io;
use std::path::PathBuf;

use serde_json::json;

use super::ffi::{Broker, QUERY_TOPIC};
use super::table::{self, Unsupported, call};
use crate::engine::Query;
use crate::host::c_text::{c_string, text};
use crate::runtime::Response;

const LIBRARY: &str = "libflux-core.so.2";

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot load Flux's library: {0}")]
    Library(String),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("Flux does not answer: {0}")]
    Unreachable(io::Error),
    #[error("Warren is not loaded in this Flux instance")]
    NotLoaded,
}

fn load_library() -> Result<(), ClientError> {
    let flux = which::which("flux").ok().and_then(|flux| flux.canonicalize().ok());
    let prefix = flux.as_deref().and_then(|flux| flux.parent()?.parent());
    let installed =
        prefix.into_iter().flat_map(|prefix| ["lib64", "lib"].map(|lib| prefix.join(lib).join(LIBRARY)));
    let path = installed.into_iter().find(|path| path.exists()).unwrap_or_else(|| PathBuf::from(LIBRARY));
    // SAFETY: the path is a C string, and the library stays loaded for as long as the process runs.
    if unsafe { libc::dlopen(c_string(&path.to_string_lossy()).as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }
        .is_null()
    {
        // SAFETY: after a failure, dlerror gives a C string, which is copied at once.
        return Err(ClientError::Library(unsafe { text(libc::dlerror()) }.into()));
    }
    Ok(table::check()?)
}

struct Connection(Broker);

impl Connection {
    /// With no `uri`, to the instance that we are inside, or else to the system's.
    fn open(uri: Option<&str>) -> io::Result<Self> {
        let uri = uri.map(c_string);
        // SAFETY: the URI is NULL or a C string.
        let handle =
            unsafe { call!(flux_open(uri.as_ref().map_or(std::ptr::null(), |uri| uri.as_ptr()), 0)) };
        if handle.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self(Broker(handle))) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no future outlives the call that made it.
        unsafe { call!(flux_close(self.0.0)) }
    }
}

/// Inside a batch job or an allocation, the plugin is in an enclosing instance.
pub fn ask(query: &Query) -> Result<Response, ClientError> {
    load_library()?;
    let mut connection = Connection::open(None).map_err(ClientError::Unreachable)?;
    loop {
        let payload = connection.0.rpc(QUERY_TOPIC, &json!(query), 0).and_then(|future| future.payload());
        match payload.and_then(|payload| Ok(serde_json::from_str(&payload)?)) {
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                let parent = connection.0.attribute(c"parent-uri").ok_or(ClientError::NotLoaded)?;
                connection = Connection::open(Some(&parent)).map_err(ClientError::Unreachable)?;
            }
            response => return response.map_err(ClientError::Unreachable),
        }
    }
}
