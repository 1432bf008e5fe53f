//! The job shell's plugin: puts a job's variables in its tasks' environment.
//!
//! It asks the job manager for them, so the workflow token is never written to the KVS or the eventlog.

use std::cell::LazyCell;
use std::ffi::{c_char, c_int, c_void};
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io, ptr};

use backon::{BlockingRetryable, ExponentialBuilder};
use serde_json::json;

use super::attributes::{AttributeError, script, source, system};
use super::ffi::{Broker, Json, QUERY_TOPIC, checked};
use super::history::PROLOG;
use super::resources::Execution;
use super::table::{call, flux_plugin_arg_t, flux_plugin_t, flux_shell_t, json_t};
use crate::directive::{Accepted, script_warnings};
use crate::engine::Query;
use crate::engine::report::TaskEnvironment;
use crate::host::c_text::{c_string, text};
use crate::host::launch::UnreadScript;
use crate::lifecycle::{NODE_PLACEHOLDER, Variables};
use crate::model::Scheduler;
use crate::runtime::{Response, guard};

/// Names the variables that Warren has set. The second is the first release's, which a running job may have.
const LISTS: [&str; 2] = ["WARREN_VARIABLES", "WARREN_PER_NODE"];
/// A starting job waits this long in all for a job manager that is without the plugin.
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(5))
    .with_total_delay(Some(Duration::from_secs(300)))
    .without_max_times();
const WARNING: c_int = 4;

#[derive(Debug, thiserror::Error)]
pub enum ShellError {
    #[error(transparent)]
    Attribute(#[from] AttributeError),
    #[error(
        "this job has #DW directives, but its Flux instance has not loaded Warren. \
         Inside a batch job or an allocation, put them on the outermost job"
    )]
    NotLoaded,
    #[error(
        "the job manager's Warren does not answer: {0}; submit the job again once `warren doctor` passes"
    )]
    NoAnswer(io::Error),
    /// This and the next are in the job manager's words.
    #[error("{0}")]
    Unready(String),
    #[error("{0}")]
    Refused(String),
    #[error("the job manager's Warren gave an answer that this one cannot read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("the job's resource set does not name this node; tell an administrator")]
    UnknownNode,
    #[error("cannot set {0}: {1}")]
    Variable(String, io::Error),
}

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
        shell.prepare().inspect_err(|error| shell.fail(&error.to_string()))
    });
    if matches!(outcome, Ok(Ok(()))) { 0 } else { -1 }
}

/// Empty unless this instance runs inside a job with storage. Then the broker that started this shell is a task of
/// that job, and has this node's values, where this shell has those of the instance's first node.
fn enclosing_jobs_variables() -> Variables {
    let Some(names) = LISTS.into_iter().find_map(|list| env::var(list).ok()) else { return Variables::new() };
    let brokers = fs::read(format!("/proc/{}/environ", parent_id())).unwrap_or_default();
    let brokers = String::from_utf8_lossy(&brokers);
    let value = |name: &str| {
        let on_this_node = brokers.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        Some((name.into(), on_this_node.map(String::from).or_else(|| env::var(name).ok())?))
    };
    names.split(' ').filter_map(value).collect()
}

/// What is doubtful in the script or the command of a job that has these variables.
fn doubts(jobspec: Json, variables: &Variables) -> Vec<String> {
    let (script, inherited) =
        (&script(jobspec).unwrap_or_default(), &Vec::from_iter(variables.keys().cloned()));
    let mut lines = script_warnings(script);
    lines.extend(
        Accepted { script, inherited, ..Accepted::default() }.cautions().iter().map(ToString::to_string),
    );
    if variables.is_empty() {
        let command: Option<Vec<String>> =
            jobspec.get(c"tasks").items().next().and_then(|it| it.get(c"command").read());
        let directory: PathBuf = system(jobspec).get(c"cwd").read().unwrap_or_default();
        let unread = UnreadScript::in_command(&command.unwrap_or_default(), &directory, Scheduler::Flux);
        lines.extend(unread.map(|it| it.to_string()));
    }
    lines
}

struct Shell(*mut flux_shell_t);

impl Shell {
    fn prepare(&self) -> Result<(), ShellError> {
        let info = self.info();
        let (jobspec, rank) = (info.get(c"jobspec"), info.get(c"rank").read::<usize>().unwrap_or_default());
        let warn = |lines: Vec<String>| lines.iter().filter(|_| rank == 0).for_each(|line| self.warn(line));
        self.remove_submitters_variables();
        let mut variables = enclosing_jobs_variables();
        if source(jobspec)?.is_some() {
            let job = info.get(c"jobid").read().unwrap_or_default();
            let may_pass = |error: &_| matches!(error, ShellError::NoAnswer(_) | ShellError::Unready(_));
            let own = (|| self.fetch(job)).retry(RETRIES).when(may_pass).call()?;
            warn(own.notices);
            variables.extend(own.variables);
        }
        if rank == 0 {
            warn(doubts(jobspec, &variables));
        }
        let nodes = LazyCell::new(|| {
            info.get(c"R").get(c"execution").read::<Execution>().unwrap_or_default().nodes()
        });
        for value in variables.values_mut().filter(|value| value.contains(NODE_PLACEHOLDER)) {
            *value = value.replace(NODE_PLACEHOLDER, nodes.get(rank).ok_or(ShellError::UnknownNode)?);
        }
        if !variables.is_empty() {
            self.set(LISTS[0], &Vec::from_iter(variables.keys().map(String::as_str)).join(" "))?;
        }
        variables.iter().try_for_each(|(name, value)| self.set(name, value))
    }

    /// A job that was submitted from inside another brings that one's paths, which lead nowhere once it ends.
    fn remove_submitters_variables(&self) {
        for list in LISTS {
            // SAFETY: the shell is live, the name is a C string, and the value is copied at once.
            let names =
                unsafe { text(call!(flux_shell_getenv(self.0, c_string(list).as_ptr()))).into_owned() };
            for name in names.split_whitespace().chain([list]) {
                // SAFETY: the shell is live, and the name is a C string.
                unsafe { call!(flux_shell_unsetenv(self.0, c_string(name).as_ptr())) };
            }
        }
    }

    fn fetch(&self, job: u64) -> Result<TaskEnvironment, ShellError> {
        // SAFETY: the shell is live, and owns the handle.
        let broker = Broker(unsafe { call!(flux_shell_get_flux(self.0)) });
        let request = |topic, payload| broker.rpc(topic, &payload, 0).and_then(|future| future.payload());
        let response =
            request(QUERY_TOPIC, json!(Query::Environment { job: job.to_string() })).map_err(|error| {
                match request(c"job-info.lookup", json!({ "id": job, "keys": ["eventlog"], "flags": 0 })) {
                    Ok(eventlog) if !eventlog.contains(PROLOG) => ShellError::NotLoaded,
                    _ => ShellError::NoAnswer(error),
                }
            })?;
        match serde_json::from_str(&response)? {
            Response::Answer(answer) => Ok(serde_json::from_value(answer)?),
            Response::Error(message) => Err(ShellError::Refused(message)),
            Response::Unready(reason) => Err(ShellError::Unready(reason)),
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

    fn set(&self, name: &str, value: &str) -> Result<(), ShellError> {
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
        checked(set).map_err(|error| ShellError::Variable(name.into(), error))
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
