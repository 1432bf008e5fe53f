//! The job manager's side of the C boundary: registering callbacks, and safe calls back into it.
//!
//! Any call here may re-enter the plugin before it returns.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::time::Instant;
use std::{io, ptr};

use serde_json::{Value, json};

use super::callbacks::CALLBACKS;
use super::ffi::{Args, Broker, Future, checked, owned_json};
use super::reactor::Reactor;
use super::table::{
    call, flux_future_t, flux_msg_handler_t, flux_msg_t, flux_plugin_arg_t, flux_plugin_t, flux_reactor_t,
    flux_t, flux_watcher_t,
};

use crate::host::c_text::{c_string, text};
use crate::host::log;
use crate::model::JobId;
use crate::runtime::{Bug, guard};

const ROLE_USER: u32 = 2;
const POLL_IN: c_int = 1;

/// # Safety
/// `plugin` is a live job manager plugin that is being loaded.
pub(super) unsafe fn install(plugin: *mut flux_plugin_t) -> io::Result<()> {
    log::to_queue();
    // SAFETY: the plugin is live. It owns the reactor from `aux_set` on, and frees it only when it is
    // itself destroyed, after which Flux makes none of these calls; the reactor owns the watchers.
    unsafe {
        checked(call!(flux_plugin_set_name(plugin, c"warren".as_ptr())))?;
        let broker = Broker(call!(flux_jobtap_get_flux(plugin)));
        let owned = Box::into_raw(Box::new(Reactor::new(Jobtap { plugin, broker })?));
        let context = owned.cast::<c_void>();
        checked(call!(flux_plugin_aux_set(plugin, c"warren".as_ptr(), context, Some(unload))))
            .inspect_err(|_| unload(context))?;
        for (topic, _) in CALLBACKS {
            checked(call!(flux_plugin_add_handler(plugin, topic.as_ptr(), Some(on_topic), context)))?;
        }
        checked(call!(flux_jobtap_service_register_ex(
            plugin,
            c"query".as_ptr(),
            ROLE_USER,
            Some(on_request),
            context
        )))?;

        let (reactor, events) = (&*owned, call!(flux_get_reactor(broker.0)));
        let waker = call!(flux_fd_watcher_create(
            events,
            reactor.waker.0.as_raw_fd(),
            POLL_IN,
            Some(on_wake),
            context
        ));
        reactor.watchers.borrow_mut().push(Watcher::start(waker)?);
        let tick = call!(flux_timer_watcher_create(events, 0.0, 0.5, Some(on_tick), context));
        reactor.watchers.borrow_mut().push(Watcher::start(tick)?);
    }
    Ok(())
}

/// # Safety
/// `context` is the one that [`install`] registered, and the plugin has not been unloaded.
unsafe fn enter<T>(context: *mut c_void, work: impl FnOnce(&Reactor) -> T) -> Result<T, Bug> {
    // SAFETY: as the caller promises. Only shared references to it are ever made.
    let reactor = unsafe { &*context.cast::<Reactor>() };
    guard(|| {
        let began = Instant::now();
        let result = work(reactor);
        reactor.stopwatch.borrow_mut().record(began.elapsed());
        result
    })
}

unsafe extern "C" fn unload(context: *mut c_void) {
    // SAFETY: Flux calls this once, with the box that `install` gave up.
    let _ = guard(|| drop(unsafe { Box::from_raw(context.cast::<Reactor>()) }));
}

unsafe extern "C" fn on_topic(
    _: *mut flux_plugin_t,
    topic: *const c_char,
    args: *mut flux_plugin_arg_t,
    context: *mut c_void,
) -> c_int {
    // SAFETY: Flux passes the registered context, and a topic and arguments that last for the call.
    let outcome = unsafe {
        let (topic, args) = (CStr::from_ptr(topic).to_bytes(), Args::borrowed(args));
        enter(context, |reactor| {
            let matches = |pattern: &[u8]| {
                pattern.strip_suffix(b"*").map_or(pattern == topic, |stem| topic.starts_with(stem))
            };
            let callback = CALLBACKS.iter().find(|(pattern, _)| matches(pattern.to_bytes()));
            let outcome = callback.map_or(Ok(()), |(_, callback)| callback(reactor, args));
            // Flux reads one key after `job.validate` and the other after `conf.update`.
            outcome.inspect_err(|message| args.reply(&json!({ "errmsg": message, "errstr": message })))
        })
    };
    // A panic refuses nothing, since the job may be one without directives.
    if matches!(outcome, Ok(Err(_))) { -1 } else { 0 }
}

unsafe extern "C" fn on_wake(_: *mut flux_reactor_t, _: *mut flux_watcher_t, _: c_int, context: *mut c_void) {
    // SAFETY: the watcher was given this context, and is destroyed before it.
    let _ = unsafe { enter(context, Reactor::work) };
}

unsafe extern "C" fn on_tick(_: *mut flux_reactor_t, _: *mut flux_watcher_t, _: c_int, context: *mut c_void) {
    // SAFETY: the watcher was given this context, and is destroyed before it.
    let _ = unsafe { enter(context, Reactor::tick) };
}

unsafe extern "C" fn on_response(future: *mut flux_future_t, context: *mut c_void) {
    // SAFETY: the future was given this context, and is destroyed before it.
    let _ = unsafe { enter(context, |reactor| reactor.hear_response(future as usize)) };
}

unsafe extern "C" fn on_request(
    _: *mut flux_t,
    _: *mut flux_msg_handler_t,
    message: *const flux_msg_t,
    context: *mut c_void,
) {
    // SAFETY: Flux passes the registered context and a live message, on which we take a reference.
    let _ =
        unsafe { enter(context, |reactor| reactor.hear_request(Message(call!(flux_msg_incref(message))))) };
}

/// Has [`Reactor::hear_response`] called when `future` is ready. The reactor must keep the future.
pub(super) fn await_response(reactor: &Reactor, future: &Future) -> io::Result<()> {
    // SAFETY: the only reactor is the boxed one that `install` made, and it drops its futures first.
    unsafe { future.then(on_response, ptr::from_ref(reactor).cast_mut().cast()) }
}

pub(super) struct Watcher(*mut flux_watcher_t);

impl Watcher {
    /// # Safety
    /// `watcher` is NULL or newly created.
    unsafe fn start(watcher: *mut flux_watcher_t) -> io::Result<Self> {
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
}

impl Jobtap {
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

    pub fn set_priority(&self, job: JobId, priority: u32) -> io::Result<()> {
        // SAFETY: the plugin is live, and an unknown job is an error.
        checked(unsafe { call!(flux_jobtap_reprioritize_job(self.plugin, job.0, priority)) })
    }
}
