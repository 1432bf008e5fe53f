//! The job manager's calls. Each only notes what happened; the reactor acts on it afterwards.
//!
//! Every job comes through here, so for one without directives they read a few keys and no more.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::ffi::{Args, Json, job_label};
use super::history::{DEPENDENCY, EPILOG, History, PROLOG};
use super::jobspec;
use super::operations::Flags;
use super::reactor::Reactor;
use super::resources::Execution;
use super::tracked::{Recall, Tracked};

use crate::config::Config;
use crate::directive::Source;
use crate::engine::Submission;
use crate::placement::Seniority;
use crate::runtime::{OutageCause, Request};

/// An error is shown to whoever caused the call.
pub(super) type Callback = fn(&Reactor, Args) -> Result<(), String>;

/// By name: a handler on `job.*` would also approve users' updates to their constraints.
pub(super) const CALLBACKS: [(&CStr, Callback); 11] = [
    (c"conf.update", configure),
    (c"plugin.query", describe),
    (c"job.validate", validate),
    (c"job.create", create),
    (c"job.state.depend", depend),
    (c"job.state.priority", prioritize),
    (c"job.priority.get", prioritize),
    (c"job.state.run", run),
    (c"job.state.cleanup", clean_up),
    (c"job.event.*", hear),
    (c"job.destroy", destroy),
];

const STATE_NEW: i64 = 1;
const STATE_SCHED: i64 = 8;

fn system(jobspec: Json<'_>) -> Json<'_> {
    jobspec.get(c"attributes").get(c"system")
}

pub(super) fn script(jobspec: Json<'_>) -> Option<std::borrow::Cow<'_, str>> {
    system(jobspec).get(c"files").get(c"script").get(c"data").text()
}

/// `None` for a job that is none of Warren's business.
pub(super) fn source(jobspec: Json) -> Result<Option<Source>, String> {
    let attribute = jobspec::attribute(system(jobspec).get(c"dw").value())?;
    Ok(Source::of_job(script(jobspec).as_deref(), &attribute))
}

/// What a job's `dependencies` name, as written.
pub(super) fn parents(jobspec: Json) -> Vec<String> {
    let dependencies: Vec<Value> = system(jobspec).get(c"dependencies").read().unwrap_or_default();
    let on_a_job =
        |dependency: &&Value| dependency["scheme"].as_str().is_some_and(|scheme| scheme.starts_with("after"));
    dependencies
        .iter()
        .filter(on_a_job)
        .filter_map(|dependency| Some(dependency["value"].as_str()?.into()))
        .collect()
}

fn read_job(args: Args) -> Result<Option<Tracked>, String> {
    let jobspec = args.get(c"jobspec");
    let Some(source) = source(jobspec)? else { return Ok(None) };
    let (id, state) = (args.job(), args.integer(c"state"));
    let (resources, constraints) =
        (jobspec.get(c"resources").value(), system(jobspec).get(c"constraints").value());
    let submitted = args.get(c"t_submit").read::<f64>().unwrap_or_default();
    let submission = Submission {
        id,
        label: job_label(id),
        seniority: Seniority([(submitted * 1e3) as u64, (submitted * 1e6) as u64, id.0]),
        uid: args.integer(c"userid") as u32,
        gid: None,
        source,
        request: jobspec::request(&resources, &constraints),
        upstream: BTreeSet::new(),
        tolerance: jobspec::tolerance(&system(jobspec).get(c"dw_failure_tolerance").value())?,
    };
    let mut history = History::default();
    history.held = args.integer(c"urgency") == 0;
    let mut job = Tracked {
        submission: Arc::new(submission),
        resources: resources.to_string().into(),
        constraints,
        nodes: Vec::new(),
        history,
        recall: if state == STATE_NEW { Recall::Whole } else { Recall::Fetching(Vec::new()) },
        // Loading asks for every priority again, and a parked job must not slip out meanwhile.
        flags: Flags { parked: state == STATE_SCHED && args.integer(c"priority") == 0, ..Flags::default() },
        decision: None,
        reported: None,
        refusal: None,
        has_parents: !parents(jobspec).is_empty(),
    };
    if state == STATE_SCHED && !job.flags.parked {
        job.presume();
    }
    Ok(Some(job))
}

/// A bad table is refused only if there is a good one to keep. Refusing the first would stop the instance.
fn configure(reactor: &Reactor, args: Args) -> Result<(), String> {
    let config = match args.get(c"conf").get(c"rabbit").value() {
        Value::Object(mut table) => {
            table.extend(
                reactor
                    .jobtap
                    .conf()
                    .get("epilog-timeout")
                    .map(|limit| ("epilog-timeout".into(), limit.clone())),
            );
            Config::from_table(Value::Object(table)).map(Arc::new).map_err(OutageCause::from)
        }
        _ => Err(OutageCause::NoTable),
    };
    let mut tracker = reactor.tracker.borrow_mut();
    tracker.site_problem = fluxion_problem(args.get(c"conf"));
    match (&config, &tracker.config) {
        (Err(OutageCause::Config(error)), Some(_)) => return Err(format!("warren: {error}")),
        (Err(cause), Some(_)) => return Err(format!("warren: needs {cause}")),
        (Ok(config), None) => {
            // So that the very first job is checked, before the engine has read any file.
            let needs_no_file = config.ruleset.is_none();
            tracker.rules = needs_no_file.then(|| config.rules().ok().map(Arc::new)).flatten();
        }
        _ => {}
    }
    tracker.config = config.as_ref().ok().cloned();
    reactor.worker.send(Request::Configure(config));
    Ok(())
}

/// Under its `fcfs` policy, Fluxion takes nodes that a job with no time limit holds to be gone for good.
fn fluxion_problem(conf: Json) -> Option<String> {
    let (queues, graph) =
        (conf.get(c"sched-fluxion-qmanager").value(), conf.get(c"sched-fluxion-resource").value());
    let policy = conf.get(c"policy").value();
    let backfills = queues["queue-policy"].as_str().is_some_and(|policy| policy != "fcfs")
        || queues["queue-policy-per-queue"].is_string();
    let has_limits = !policy["jobspec"]["defaults"]["system"]["duration"].is_null()
        || !policy["limits"]["duration"].is_null();
    let uses_fluxion = !queues.is_null() || !graph.is_null();
    (uses_fluxion && !backfills && !has_limits).then(|| {
        "Fluxion will deny a job whose rabbit's nodes are held by jobs with no time limit; set \
         sched-fluxion-qmanager.queue-policy to \"easy\", or policy.jobspec.defaults.system.duration"
            .into()
    })
}

fn describe(reactor: &Reactor, args: Args) -> Result<(), String> {
    let description = {
        let tracker = reactor.tracker.borrow();
        let recovering = tracker.jobs.values().filter(|job| job.decision.is_none()).count();
        let waiting_for = tracker.outage.as_ref().map(|outage| outage.cause.to_string());
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "jobs": tracker.jobs.len(),
            "jobs_without_ruling": recovering,
            "waiting_for": waiting_for,
            "call_microseconds": reactor.stopwatch.borrow().summary(),
        })
    };
    args.reply(&description);
    Ok(())
}

/// Also called for an update, which is no time to judge a job again by what has changed since.
fn validate(reactor: &Reactor, args: Args) -> Result<(), String> {
    if args.integer(c"state") != STATE_NEW {
        return Ok(());
    }
    let tracker = reactor.tracker.borrow();
    match tracker.jobs.get(&args.job()) {
        Some(job) => job.refusal.clone().map_or(Ok(()), Err),
        None => {
            drop(tracker);
            read_job(args).map(drop)
        }
    }
}

fn create(reactor: &Reactor, args: Args) -> Result<(), String> {
    // A malformed attribute is for `validate` to refuse.
    if let Ok(Some(mut job)) = read_job(args) {
        reactor.jobtap.subscribe(args.job());
        let mut tracker = reactor.tracker.borrow_mut();
        job.refusal = if job.recall == Recall::Whole {
            tracker.admit(&job.submission).err().map(|rejection| rejection.brief())
        } else {
            None
        };
        tracker.track(job);
        reactor.waker.wake();
    }
    note_resources(reactor, args);
    Ok(())
}

fn depend(reactor: &Reactor, args: Args) -> Result<(), String> {
    let is_new =
        reactor.tracker.borrow().jobs.get(&args.job()).is_some_and(|job| job.recall == Recall::Whole);
    if is_new {
        reactor.jobtap.add_dependency(args.job(), DEPENDENCY).map_err(|error| error.to_string())?;
    }
    Ok(())
}

/// "Priority unavailable" would be simpler, but takes the scheduler down if it races with an allocation.
fn prioritize(reactor: &Reactor, args: Args) -> Result<(), String> {
    if reactor.tracker.borrow().jobs.get(&args.job()).is_some_and(|job| job.flags.parked) {
        args.reply(&json!({ "priority": 0 }));
    }
    Ok(())
}

fn run(reactor: &Reactor, args: Args) -> Result<(), String> {
    note_resources(reactor, args);
    if reactor.is_tracking(args.job()) {
        reactor.jobtap.start_prolog(PROLOG).map_err(|error| error.to_string())
    } else {
        Ok(())
    }
}

fn clean_up(reactor: &Reactor, args: Args) -> Result<(), String> {
    if reactor.is_tracking(args.job()) {
        reactor.jobtap.start_epilog(EPILOG).map_err(|error| error.to_string())
    } else {
        Ok(())
    }
}

fn note_resources(reactor: &Reactor, args: Args) {
    let Some(execution) = args.get(c"R").get(c"execution").read::<Execution>() else { return };
    let (id, mut tracker) = (args.job(), reactor.tracker.borrow_mut());
    tracker.occupancy.enter(id, execution.ranks());
    if let Some(job) = tracker.jobs.get_mut(&id) {
        job.nodes = execution.nodes();
        tracker.move_up();
    }
    if tracker.follows_idle_nodes {
        reactor.waker.wake();
    }
}

fn hear(reactor: &Reactor, args: Args) -> Result<(), String> {
    let (id, event) = (args.job(), args.get(c"entry").read());
    let mut tracker = reactor.tracker.borrow_mut();
    tracker.stop_presuming(id);
    if let Some((job, event)) = tracker.jobs.get_mut(&id).zip(event) {
        job.hear(event);
        if tracker.dirty.insert(id) {
            reactor.waker.wake();
        }
    }
    Ok(())
}

fn destroy(reactor: &Reactor, args: Args) -> Result<(), String> {
    let (id, mut tracker) = (args.job(), reactor.tracker.borrow_mut());
    tracker.occupancy.leave(id);
    if tracker.jobs.contains_key(&id) || tracker.follows_idle_nodes {
        tracker.forget(id);
        reactor.waker.wake();
    }
    Ok(())
}
