//! The job manager's way in across the C boundary: loading the plugin, and every call that Flux makes to it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::time::Instant;

use serde_json::json;

use super::callbacks::CALLBACKS;
use super::ffi::{Args, checked};
use super::jobtap::{Jobtap, Message, Watcher};
use super::reactor::Reactor;
use super::table::{
    self, call, flux_future_t, flux_msg_handler_t, flux_msg_t, flux_plugin_arg_t, flux_plugin_t,
    flux_reactor_t, flux_t, flux_watcher_t,
};
use crate::host::log;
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
        if table::check().is_err() {
            let no_context = std::ptr::null_mut();
            return checked(call!(flux_plugin_add_handler(
                plugin,
                c"conf.update".as_ptr(),
                Some(refuse),
                no_context
            )));
        }
        let owned = Box::into_raw(Box::new(Reactor::new(Jobtap::new(plugin))?));
        let (context, broker) = (owned.cast::<c_void>(), (*owned).jobtap.broker);
        (*owned).jobtap.send_responses_to(on_response, context);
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
        reactor.latencies.borrow_mut().record(began.elapsed());
        result
    })
}

/// Flux reads one key after `job.validate` and the other after `conf.update`.
fn report(args: Args, error: &dyn std::error::Error) {
    args.reply(&json!({ "errmsg": error.to_string(), "errstr": error.to_string() }));
}

/// Fails the load from its first `conf.update`, which alone can give whoever loads the plugin a message.
unsafe extern "C" fn refuse(
    _: *mut flux_plugin_t,
    _: *const c_char,
    args: *mut flux_plugin_arg_t,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the arguments last for the call.
    let _ = guard(|| table::check().inspect_err(|error| report(unsafe { Args::borrowed(args) }, error)));
    -1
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
            outcome.inspect_err(|error| report(args, error))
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
    let _ = unsafe { enter(context, |reactor| reactor.handle_response(future as usize)) };
}

unsafe extern "C" fn on_request(
    _: *mut flux_t,
    _: *mut flux_msg_handler_t,
    message: *const flux_msg_t,
    context: *mut c_void,
) {
    // SAFETY: Flux passes the registered context and a live message, on which we take a reference.
    let _ = unsafe {
        enter(context, |reactor| reactor.handle_request(Message::new(call!(flux_msg_incref(message)))))
    };
}
