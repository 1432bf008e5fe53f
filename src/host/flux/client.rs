//! The command's way to the job manager's plugin, through the library of the Flux that is on `PATH`.

use std::io;
use std::path::PathBuf;

use serde_json::json;

use super::QUERY_TOPIC;
use super::ffi::Broker;
use super::table::{self, call};
use crate::engine::Query;
use crate::host::c_text::{c_string, text};
use crate::runtime::Response;

const LIBRARY: &str = "libflux-core.so.2";

fn load_library() -> Result<(), String> {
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
        return Err(format!("cannot load Flux's library: {}", unsafe { text(libc::dlerror()) }));
    }
    table::load().map(drop)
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

    fn parent(&self) -> Option<String> {
        // SAFETY: the handle is live, and the value is copied while it is.
        let uri = unsafe { text(call!(flux_attr_get(self.0.0, c"parent-uri".as_ptr()))) };
        (!uri.is_empty()).then(|| uri.into_owned())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no future outlives the call that made it.
        unsafe { call!(flux_close(self.0.0)) }
    }
}

/// Inside a batch job or an allocation, the plugin is in an enclosing instance.
pub fn ask(query: &Query) -> Result<Response, String> {
    load_library()?;
    let unreachable = |error| format!("Flux does not answer: {error}");
    let mut connection = Connection::open(None).map_err(unreachable)?;
    loop {
        let payload = connection.0.rpc(QUERY_TOPIC, &json!(query), 0).and_then(|future| future.payload());
        match payload.and_then(|payload| Ok(serde_json::from_str(&payload)?)) {
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                let parent = connection.parent().ok_or("Warren is not loaded in this Flux instance")?;
                connection = Connection::open(Some(&parent)).map_err(unreachable)?;
            }
            response => return response.map_err(unreachable),
        }
    }
}
