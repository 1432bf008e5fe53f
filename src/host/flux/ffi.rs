//! Safe handles on the parts of Flux that the job manager and the job shell share.
//!
//! None is `Send`: Flux is called only on the thread that it called us on.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::{io, ptr};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::table::{call, flux_future_t, flux_plugin_arg_t, flux_t, json_t};
use crate::host::c_text::{c_string, text};
use crate::model::JobId;

/// Where the job manager answers queries.
pub(super) const QUERY_TOPIC: &CStr = c"job-manager.warren.query";
const ARG_IN: c_int = 0;
const ARG_OUT: c_int = 1;
const ANY_NODE: u32 = u32::MAX;
const JSON_COMPACT_ANY: usize = 0x20 | 0x200;

/// Flux's convention: a negative result, with `errno`.
pub(super) fn checked(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Part of a JSON document that Flux owns. Reading one key costs nothing for the others, which may
/// include a whole batch script.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(*const json_t, PhantomData<&'a ()>);

impl<'a> Json<'a> {
    /// # Safety
    /// `json` is NULL, or is neither changed nor freed during `'a`.
    pub unsafe fn borrowed(json: *const json_t) -> Self {
        Self(json, PhantomData)
    }

    /// Absent if this is absent, is no object, or lacks the key.
    pub fn get(self, key: &CStr) -> Self {
        // SAFETY: the function accepts NULL and any type, and the child lives as long as its parent.
        Self(unsafe { call!(json_object_get(self.0, key.as_ptr())) }, PhantomData)
    }

    pub fn text(self) -> Option<Cow<'a, str>> {
        // SAFETY: the function accepts NULL and any type, and the string lives as long as the value.
        unsafe {
            Some(call!(json_string_value(self.0)))
                .filter(|string| !string.is_null())
                .map(|string| text(string))
        }
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        // SAFETY: the function accepts NULL and any type, and an item lives as long as its array.
        let items = (0..).map(move |index| unsafe { call!(json_array_get(self.0, index)) });
        items.take_while(|item| !item.is_null()).map(|item| Self(item, PhantomData))
    }

    /// `None` if it is absent, and also if it cannot be read. Only [`Self::parse`] tells the two apart.
    pub fn read<T: DeserializeOwned>(self) -> Option<T> {
        self.parse().ok()?
    }

    /// What is absent reads as null. Flux accepts far deeper nesting than this does.
    pub fn parse<T: DeserializeOwned>(self) -> serde_json::Result<T> {
        if self.0.is_null() {
            return T::deserialize(Value::Null);
        }
        // SAFETY: the value is live, and the dump is ours to free once it has been parsed.
        unsafe {
            let dump = call!(json_dumps(self.0, JSON_COMPACT_ANY));
            let parsed = serde_json::from_str(&text(dump));
            libc::free(dump.cast());
            parsed
        }
    }

    /// # Safety
    /// Nothing, in Flux or here, is borrowing the value that this replaces.
    pub unsafe fn set(self, key: &CStr, value: &Value) -> io::Result<()> {
        // SAFETY: the function accepts NULL and any type, and takes over the new value.
        checked(unsafe { call!(json_object_set_new(self.0.cast_mut(), key.as_ptr(), owned_json(value))) })
    }
}

/// A new value for a call whose format is `"o"`, which takes it over.
pub(super) fn owned_json(value: &Value) -> *mut json_t {
    // SAFETY: the text is a C string, and the error argument is optional.
    unsafe { call!(json_loads(c_string(&value.to_string()).as_ptr(), 0, ptr::null_mut())) }
}

/// The arguments of a plugin callback.
#[derive(Clone, Copy)]
pub(super) struct Args<'a>(*mut flux_plugin_arg_t, PhantomData<&'a ()>);

impl<'a> Args<'a> {
    /// # Safety
    /// `args` is live during `'a`.
    pub unsafe fn borrowed(args: *mut flux_plugin_arg_t) -> Self {
        Self(args, PhantomData)
    }

    pub fn get(self, key: &CStr) -> Json<'a> {
        let mut root: *const json_t = ptr::null();
        // SAFETY: "o" stores one borrowed pointer, which lives as long as the arguments.
        unsafe {
            call!(flux_plugin_arg_unpack(self.0, ARG_IN, c"o".as_ptr(), &raw mut root));
            Json::borrowed(root).get(key)
        }
    }

    /// Zero if it is absent.
    pub fn integer(self, key: &CStr) -> i64 {
        let mut integer = 0i64;
        // SAFETY: the format takes a key and stores one 64-bit integer.
        unsafe {
            call!(flux_plugin_arg_unpack(self.0, ARG_IN, c"{s:I}".as_ptr(), key.as_ptr(), &raw mut integer))
        };
        integer
    }

    pub fn job(self) -> JobId {
        JobId(self.integer(c"id") as u64)
    }

    /// Adds these keys to what the callback returns.
    pub fn reply(self, keys: &Value) {
        // SAFETY: the arguments are live, and the text is a C string.
        unsafe { call!(flux_plugin_arg_set(self.0, ARG_OUT, c_string(&keys.to_string()).as_ptr())) };
    }

    /// Changes these keys for the plugins that are called after this one.
    ///
    /// # Safety
    /// No [`Json`] of their old values is in use.
    pub unsafe fn amend(self, keys: &Value) {
        // SAFETY: the arguments are live, and the text is a C string.
        unsafe { call!(flux_plugin_arg_set(self.0, ARG_IN, c_string(&keys.to_string()).as_ptr())) };
    }
}

/// A connection to the broker, which Flux keeps open for longer than any plugin.
#[derive(Clone, Copy)]
pub(super) struct Broker(pub *mut flux_t);

impl Broker {
    pub const STREAMING: c_int = 2;
    pub const NO_RESPONSE: c_int = 1;

    pub fn rpc(self, topic: &CStr, payload: &Value, flags: c_int) -> io::Result<Future> {
        let payload = c_string(&payload.to_string());
        // SAFETY: the handle is live, and the texts are C strings that Flux copies.
        Future::new(unsafe { call!(flux_rpc(self.0, topic.as_ptr(), payload.as_ptr(), ANY_NODE, flags)) })
    }

    pub fn attribute(self, name: &CStr) -> Option<String> {
        // SAFETY: the handle is live, and the value is copied while it is.
        let value = unsafe { text(call!(flux_attr_get(self.0, name.as_ptr()))) };
        (!value.is_empty()).then(|| value.into_owned())
    }

    pub fn log(self, level: c_int, line: &str) {
        // SAFETY: the handle is live, and the format takes one C string.
        unsafe { call!(flux_log(self.0, level, c"warren: %s".as_ptr(), c_string(line).as_ptr())) };
    }

    /// Writes keys in a job's KVS directory.
    pub fn commit<'a>(
        self,
        job: JobId,
        keys: impl Iterator<Item = (&'a String, &'a Value)>,
    ) -> io::Result<Future> {
        // SAFETY: each buffer is as long as its call is told, and the transaction is copied by the commit
        // and destroyed on every path.
        unsafe {
            let transaction = call!(flux_kvs_txn_create());
            let mut path: [c_char; 256] = [0; 256];
            let filled = keys.into_iter().try_for_each(|(key, value)| {
                checked(call!(flux_job_kvs_key(path.as_mut_ptr(), 256, job.0, c_string(key).as_ptr())))?;
                checked(call!(flux_kvs_txn_put(
                    transaction,
                    0,
                    path.as_ptr(),
                    c_string(&value.to_string()).as_ptr()
                )))
            });
            let commit = filled
                .and_then(|()| Future::new(call!(flux_kvs_commit(self.0, ptr::null(), 0, transaction))));
            call!(flux_kvs_txn_destroy(transaction));
            commit
        }
    }
}

/// A request in flight. Dropping it drops its callback too.
pub(super) struct Future(*mut flux_future_t);

impl Future {
    fn new(future: *mut flux_future_t) -> io::Result<Self> {
        if future.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self(future)) }
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }

    /// # Safety
    /// `context` is what `callback` expects, and outlives this future.
    pub unsafe fn then(
        &self,
        callback: unsafe extern "C" fn(*mut flux_future_t, *mut c_void),
        context: *mut c_void,
    ) -> io::Result<()> {
        // SAFETY: the future is live, and the caller vouches for the rest.
        checked(unsafe { call!(flux_future_then(self.0, -1.0, Some(callback), context)) })
    }

    /// Whether it succeeded. Outside a callback this blocks.
    pub fn outcome(&self) -> io::Result<()> {
        // SAFETY: the future is live, and the result argument is optional.
        checked(unsafe { call!(flux_future_get(self.0, ptr::null_mut())) })
    }

    /// An RPC's response. Outside a callback this blocks.
    pub fn payload(&self) -> io::Result<String> {
        let mut payload = ptr::null();
        // SAFETY: the future is live, and its payload is copied before it can change.
        unsafe { checked(call!(flux_rpc_get(self.0, &raw mut payload))).map(|()| text(payload).into_owned()) }
    }

    /// The same, to be read a part at a time.
    pub fn json(&self) -> io::Result<Json<'_>> {
        let mut json: *const json_t = ptr::null();
        // SAFETY: "o" stores one borrowed pointer, which lives as long as the response.
        unsafe {
            checked(call!(flux_rpc_get_unpack(self.0, c"o".as_ptr(), &raw mut json)))
                .map(|()| Json::borrowed(json))
        }
    }

    /// Readies a streaming RPC for its next response.
    pub fn reset(&mut self) {
        // SAFETY: the future is live.
        unsafe { call!(flux_future_reset(self.0)) }
    }

    pub fn matchtag(&self) -> u32 {
        // SAFETY: the future is live.
        unsafe { call!(flux_rpc_get_matchtag(self.0)) }
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        // SAFETY: the future is ours, and Flux allows this even within its own callback.
        unsafe { call!(flux_future_destroy(self.0)) }
    }
}

/// In F58 with a plain `f`, as flux-coral2 puts it in a Workflow.
pub(super) fn job_label(job: JobId) -> String {
    let mut label: [c_char; 32] = [0; 32];
    // SAFETY: the buffer is as long as the call is told, and ends in NUL whether or not it succeeds.
    unsafe {
        call!(flux_job_id_encode(job.0, c"f58plain".as_ptr(), label.as_mut_ptr(), 31));
        text(label.as_ptr()).into_owned()
    }
}

pub(super) fn parse_job_id(label: &str) -> Option<JobId> {
    let mut id = 0;
    // SAFETY: the label is a C string, and there is room for the result.
    checked(unsafe { call!(flux_job_id_parse(c_string(label).as_ptr(), &raw mut id)) })
        .ok()
        .map(|()| JobId(id))
}
