//! The job shell's plugin: puts a job's variables in its tasks' environment.
//!
//! It asks the job manager for them, so the workflow token is never written to the KVS or the eventlog.

use std::ffi::{c_char, c_int, c_void};
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};
use std::{env, fs, io, ptr};

use serde_json::json;

use super::QUERY_TOPIC;
use super::callbacks::{script, source};
use super::ffi::{Broker, Json, checked};
use super::history::PROLOG;
use super::resources::Execution;
use super::table::{call, flux_plugin_arg_t, flux_plugin_t, flux_shell_t, json_t};
use crate::directive::script_warnings;
use crate::engine::Query;
use crate::engine::report::TaskEnvironment;
use crate::host::c_text::c_string;
use crate::lifecycle::NODE_PLACEHOLDER;
use crate::runtime::Response;
use crate::runtime::guard;

/// Names the variables that differ by node, for the shells of an instance that runs inside the job.
const PER_NODE: &str = "WARREN_PER_NODE";
/// How long the job manager may be without the plugin before a starting job gives up.
const PATIENCE: Duration = Duration::from_secs(300);
const WARNING: c_int = 4;

/// # Safety
/// `plugin` is a live job shell plugin that is being loaded.
pub(super) unsafe fn install(plugin: *mut flux_plugin_t) -> io::Result<()> {
    // SAFETY: the plugin is live, and the callback needs no context.
    unsafe {
        checked(call!(flux_plugin_set_name(plugin, c"warren".as_ptr())))?;
        checked(call!(flux_plugin_add_handler(
            plugin,
            c"shell.init".as_ptr(),
            Some(on_init),
            ptr::null_mut()
        )))
    }
}

unsafe extern "C" fn on_init(
    plugin: *mut flux_plugin_t,
    _: *const c_char,
    _: *mut flux_plugin_arg_t,
    _: *mut c_void,
) -> c_int {
    let outcome = guard(|| {
        // SAFETY: Flux passes a live plugin, whose shell outlives it.
        let shell = Shell(unsafe { call!(flux_plugin_get_shell(plugin)) });
        shell.prepare().inspect_err(|message| shell.fail(message))
    });
    if matches!(outcome, Ok(Ok(()))) { 0 } else { -1 }
}

struct Shell(*mut flux_shell_t);

impl Shell {
    fn prepare(&self) -> Result<(), String> {
        let info = self.info();
        let (jobspec, rank) = (info.get(c"jobspec"), info.get(c"rank").read::<usize>().unwrap_or_default());
        let warn = |lines: Vec<String>| lines.iter().filter(|_| rank == 0).for_each(|line| self.warn(line));
        warn(script(jobspec).map(|script| script_warnings(&script)).unwrap_or_default());
        self.inherit_this_nodes_values()?;
        if source(jobspec)?.is_none() {
            return Ok(());
        }
        let TaskEnvironment { variables, notices } =
            self.fetch(info.get(c"jobid").read().unwrap_or_default())?;
        warn(notices);
        let per_node: Vec<_> =
            variables.iter().filter(|(_, value)| value.contains(NODE_PLACEHOLDER)).collect();
        variables.iter().try_for_each(|(name, value)| self.set(name, value))?;
        if !per_node.is_empty() {
            let nodes = info.get(c"R").get(c"execution").read::<Execution>().unwrap_or_default().nodes();
            let node = nodes.get(rank).ok_or("the job's resource set does not name this node")?;
            per_node
                .iter()
                .try_for_each(|(name, value)| self.set(name, &value.replace(NODE_PLACEHOLDER, node)))?;
            self.set(
                PER_NODE,
                &per_node.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" "),
            )?;
        }
        Ok(())
    }

    /// An inner job, like this shell, brings the values of the instance's first node. The broker that
    /// started this shell was a task of the outer job, and has this node's.
    fn inherit_this_nodes_values(&self) -> Result<(), String> {
        let Ok(names) = env::var(PER_NODE) else { return Ok(()) };
        let environment = fs::read(format!("/proc/{}/environ", parent_id())).unwrap_or_default();
        let environment = String::from_utf8_lossy(&environment);
        let variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
        let mut per_node =
            variables.filter(|(name, _)| names.split(' ').any(|listed| listed == *name) && self.has(name));
        per_node.try_for_each(|(name, value)| self.set(name, value))
    }

    fn fetch(&self, job: u64) -> Result<TaskEnvironment, String> {
        // SAFETY: the shell is live, and owns the handle.
        let broker = Broker(unsafe { call!(flux_shell_get_flux(self.0)) });
        let request = |topic, payload| broker.rpc(topic, &payload, 0).and_then(|future| future.payload());
        let began = Instant::now();
        loop {
            let response = request(QUERY_TOPIC, json!(Query::Environment { job: job.to_string() }));
            let reason = match response.and_then(|payload| Ok(serde_json::from_str(&payload)?)) {
                Ok(Response::Answer(answer)) => {
                    return serde_json::from_value(answer).map_err(|error| error.to_string());
                }
                Ok(Response::Error(message)) => return Err(message),
                Ok(Response::Unready(reason)) => reason,
                Err(error) => {
                    let eventlog =
                        request(c"job-info.lookup", json!({ "id": job, "keys": ["eventlog"], "flags": 0 }));
                    if eventlog.is_ok_and(|eventlog| !eventlog.contains(PROLOG)) {
                        return Err(
                            "this job has #DW directives, but its Flux instance has not loaded Warren. \
                                    Inside a batch job or an allocation, put them on the outermost job"
                                .into(),
                        );
                    }
                    format!("the job manager's Warren does not answer: {error}")
                }
            };
            if began.elapsed() > PATIENCE {
                return Err(reason);
            }
            std::thread::sleep(
                (began.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(5)),
            );
        }
    }

    fn info(&self) -> Json<'_> {
        let mut info: *const json_t = ptr::null();
        // SAFETY: "o" stores one pointer to a value that the shell keeps. Setting variables changes only
        // the environment within it, which is never borrowed.
        unsafe {
            call!(flux_shell_info_unpack(self.0, c"o".as_ptr(), &raw mut info));
            Json::borrowed(info)
        }
    }

    fn has(&self, name: &str) -> bool {
        // SAFETY: the shell is live, and the name is a C string.
        !unsafe { call!(flux_shell_getenv(self.0, c_string(name).as_ptr())) }.is_null()
    }

    fn set(&self, name: &str, value: &str) -> Result<(), String> {
        // SAFETY: the shell is live, and the format takes one C string.
        let set = unsafe {
            call!(flux_shell_setenvf(
                self.0,
                1,
                c_string(name).as_ptr(),
                c"%s".as_ptr(),
                c_string(value).as_ptr()
            ))
        };
        checked(set).map_err(|error| format!("cannot set {name}: {error}"))
    }

    fn warn(&self, line: &str) {
        // SAFETY: the file is optional, and the format takes one C string.
        unsafe {
            call!(flux_shell_log(
                c"warren".as_ptr(),
                WARNING,
                ptr::null(),
                0,
                c"%s".as_ptr(),
                c_string(line).as_ptr()
            ))
        }
    }

    fn fail(&self, message: &str) {
        // SAFETY: the format takes one C string.
        unsafe { call!(flux_shell_raise(c"dws".as_ptr(), 0, c"%s".as_ptr(), c_string(message).as_ptr())) }
    }
}
