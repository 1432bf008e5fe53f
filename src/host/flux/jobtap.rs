//! Safe calls into the job manager. Any of them may re-enter the plugin before it returns.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::{io, ptr};

use serde_json::Value;

use super::attributes::system;
use super::ffi::{Args, Broker, Future, checked, owned_json};
use super::table::{call, flux_future_t, flux_msg_t, flux_plugin_t, flux_watcher_t};
use crate::host::c_text::{c_string, text};
use crate::model::JobId;

pub(super) const STATE_NEW: i64 = 1;
pub(super) const STATE_DEPEND: i64 = 2;
pub(super) const STATE_SCHED: i64 = 8;

type OnResponse = unsafe extern "C" fn(*mut flux_future_t, *mut c_void);

pub(super) struct Watcher(*mut flux_watcher_t);

impl Watcher {
    /// # Safety
    /// `watcher` is NULL or newly created.
    pub unsafe fn start(watcher: *mut flux_watcher_t) -> io::Result<Self> {
        if watcher.is_null() {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: as the caller promises.
        unsafe { call!(flux_watcher_start(watcher)) };
        Ok(Self(watcher))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // SAFETY: the watcher is ours.
        unsafe { call!(flux_watcher_destroy(self.0)) }
    }
}

/// A request that has yet to be answered.
pub(super) struct Message(*const flux_msg_t);

impl Message {
    /// # Safety
    /// The caller gives up a reference to a live message.
    pub unsafe fn new(message: *const flux_msg_t) -> Self {
        Self(message)
    }

    /// The sender's uid, which the broker has verified, and the payload.
    pub fn read(&self) -> io::Result<(u32, String)> {
        let (mut uid, mut payload) = (u32::MAX, ptr::null());
        // SAFETY: the message is live, and the payload is copied while it is.
        unsafe {
            checked(call!(flux_msg_get_userid(self.0, &raw mut uid)))?;
            checked(call!(flux_request_decode(self.0, ptr::null_mut(), &raw mut payload)))?;
            Ok((uid, text(payload).into_owned()))
        }
    }

    pub fn respond(self, broker: Broker, payload: &str) {
        // SAFETY: the handle and the message are live, and the payload is a C string.
        unsafe { call!(flux_respond(broker.0, self.0, c_string(payload).as_ptr())) };
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `on_request` took.
        unsafe { call!(flux_msg_decref(self.0)) }
    }
}

pub(super) struct Jobtap {
    plugin: *mut flux_plugin_t,
    pub broker: Broker,
    on_response: Cell<Option<(OnResponse, *mut c_void)>>,
}

impl Jobtap {
    /// # Safety
    /// `plugin` is a job manager plugin that outlives this.
    pub unsafe fn new(plugin: *mut flux_plugin_t) -> Self {
        // SAFETY: as the caller promises.
        let broker = Broker(unsafe { call!(flux_jobtap_get_flux(plugin)) });
        Self { plugin, broker, on_response: Cell::new(None) }
    }

    /// # Safety
    /// `context` is what `callback` expects, and outlives every future that is given to [`Self::await_response`].
    pub unsafe fn send_responses_to(&self, callback: OnResponse, context: *mut c_void) {
        self.on_response.set(Some((callback, context)));
    }

    pub fn await_response(&self, future: &Future) -> io::Result<()> {
        let (callback, context) = self.on_response.get().ok_or(io::ErrorKind::NotConnected)?;
        // SAFETY: as `send_responses_to` was promised.
        unsafe { future.then(callback, context) }
    }

    /// The `conf` that the plugin was loaded with.
    pub fn conf(&self) -> Value {
        // SAFETY: the plugin is live, and the text is NULL or a C string that it owns.
        serde_json::from_str(&unsafe { text(call!(flux_plugin_get_conf(self.plugin))) }).unwrap_or_default()
    }

    pub fn subscribe(&self, job: JobId) {
        // SAFETY: the plugin is live, and an unknown job is an error.
        unsafe { call!(flux_jobtap_job_subscribe(self.plugin, job.0)) };
    }

    pub fn look_up<T>(&self, job: JobId, read: impl FnOnce(Args) -> T) -> Option<T> {
        // SAFETY: the arguments are ours, and `read` cannot keep them.
        unsafe {
            let args =
                Some(call!(flux_jobtap_job_lookup(self.plugin, job.0))).filter(|args| !args.is_null())?;
            let found = read(Args::borrowed(args));
            call!(flux_plugin_arg_destroy(args));
            Some(found)
        }
    }

    pub fn add_dependency(&self, job: JobId, name: &str) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe { call!(flux_jobtap_dependency_add(self.plugin, job.0, c_string(name).as_ptr())) })
    }

    pub fn remove_dependency(&self, job: JobId, name: &str) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe { call!(flux_jobtap_dependency_remove(self.plugin, job.0, c_string(name).as_ptr())) })
    }

    /// For the job whose callback this is.
    pub fn start_prolog(&self, name: &str) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe { call!(flux_jobtap_prolog_start(self.plugin, c_string(name).as_ptr())) })
    }

    /// For the job whose callback this is.
    pub fn start_epilog(&self, name: &str) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe { call!(flux_jobtap_epilog_start(self.plugin, c_string(name).as_ptr())) })
    }

    pub fn finish_prolog(&self, job: JobId, name: &str, status: c_int) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe {
            call!(flux_jobtap_prolog_finish(self.plugin, job.0, c_string(name).as_ptr(), status))
        })
    }

    pub fn finish_epilog(&self, job: JobId, name: &str, status: c_int) -> io::Result<()> {
        // SAFETY: the plugin is live, and Flux copies the name.
        checked(unsafe {
            call!(flux_jobtap_epilog_finish(self.plugin, job.0, c_string(name).as_ptr(), status))
        })
    }

    pub fn raise(&self, job: JobId, kind: &str, severity: c_int, note: &str) -> io::Result<()> {
        let (kind, note) = (c_string(kind), c_string(note));
        // SAFETY: the plugin is live, and the format takes one C string.
        checked(unsafe {
            call!(flux_jobtap_raise_exception(
                self.plugin,
                job.0,
                kind.as_ptr(),
                severity,
                c"%s".as_ptr(),
                note.as_ptr()
            ))
        })
    }

    pub fn post(&self, job: JobId, event: &str, context: &Value) -> io::Result<()> {
        let event = c_string(event);
        // SAFETY: the plugin is live, and the format takes over one JSON value.
        checked(unsafe {
            call!(flux_jobtap_event_post_pack(
                self.plugin,
                job.0,
                event.as_ptr(),
                c"o".as_ptr(),
                owned_json(context)
            ))
        })
    }

    pub fn update_jobspec(&self, job: JobId, update: &Value) -> io::Result<()> {
        // SAFETY: the plugin is live, and the format takes over one JSON value.
        checked(unsafe {
            call!(flux_jobtap_jobspec_update_id_pack(self.plugin, job.0, c"o".as_ptr(), owned_json(update)))
        })
    }

    /// Changes the job manager's own copy of a jobspec, which the scheduler gets with the next request for nodes.
    /// Unlike an update, it takes the job through no state, and does not outlast the broker.
    pub fn replace_constraints(&self, job: JobId, constraints: &Value) -> io::Result<()> {
        // SAFETY: this is not called within a callback, and between calls Flux borrows only the queue's name.
        let replace = |args: Args| unsafe { system(args.get(c"jobspec")).set(c"constraints", constraints) };
        self.look_up(job, replace).ok_or(io::ErrorKind::NotFound)?
    }

    /// Has the plugins work out every queued job's priority again.
    pub fn reprioritize_all(&self) -> io::Result<()> {
        // SAFETY: the plugin is live.
        checked(unsafe { call!(flux_jobtap_reprioritize_all(self.plugin)) })
    }

    pub fn set_priority(&self, job: JobId, priority: u32) -> io::Result<()> {
        // SAFETY: the plugin is live, and an unknown job is an error.
        checked(unsafe { call!(flux_jobtap_reprioritize_job(self.plugin, job.0, priority)) })
    }
}
