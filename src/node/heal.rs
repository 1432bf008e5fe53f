//! Rescans the controllers that differ from the kernel until they agree, or the time is up.
//!
//! One rescan is not enough. It returns before it has run, it can come before the attach that it was
//! meant to find, and for a reused namespace id it only removes the old device.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use backon::{BackoffBuilder, ExponentialBuilder};

use super::{Controller, Devices, Problem, log_line};
use crate::model::{Span, counted};

/// A rescan usually lands within 100 ms. One that has shown nothing by this time is repeated.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const RESCANS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_PAUSE)
    .with_max_delay(Duration::from_secs(4))
    .without_max_times();
/// How often to look whether a rescan has landed.
const RESCAN_POLL: Duration = Duration::from_millis(25);
/// How often to look at a node that agrees, while storage is being attached or detached.
const IDLE_POLL: Duration = Duration::from_millis(500);

/// Differences that outlasted the time allowed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}; not healed in {}", Summary(problems), Span(*limit))]
pub struct Unhealed {
    problems: Vec<Problem>,
    limit: Duration,
}

/// Problems in one line, short enough for a drain reason: a rabbit's 16 drives poll to fail alike.
struct Summary<'a>(&'a [Problem]);

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (named, rest) = self.0.split_at(self.0.len().min(2));
        f.write_str(&Vec::from_iter(named.iter().map(|problem| problem.text.as_str())).join("; "))?;
        match rest.len() {
            0 => Ok(()),
            more => write!(f, "; {}", counted(more as u64, "more problem")),
        }
    }
}

/// Decides when to rescan and when to give up. Pure.
#[derive(Default)]
struct Schedule {
    limit: Option<Duration>,
    /// When the node last went from agreeing to differing.
    since: Option<Instant>,
    /// The latest rescan of each controller that differs.
    attempts: BTreeMap<String, Attempt>,
}

struct Attempt {
    problems: Vec<Problem>,
    at: Instant,
    repeats: usize,
}

impl Schedule {
    /// The controllers to rescan now.
    fn due(&mut self, problems: &[Problem], now: Instant) -> Result<Vec<String>, Unhealed> {
        if let (Some(since), Some(limit)) = (self.since, self.limit)
            && !problems.is_empty()
            && now - since >= limit
        {
            return Err(Unhealed { problems: problems.to_vec(), limit });
        }
        self.since = problems.first().and(self.since.or(Some(now)));
        self.attempts.retain(|name, _| problems.iter().any(|problem| problem.controller == *name));
        let mut due = Vec::new();
        for problems in problems.chunk_by(|a, b| a.controller == b.controller) {
            let controller = &problems[0].controller;
            // A change means that the last rescan has landed, and left something for the next.
            let last = self.attempts.get(controller).filter(|last| last.problems == problems);
            if last.is_some_and(|last| now - last.at < RESCANS.build().nth(last.repeats).unwrap_or_default())
            {
                continue;
            }
            let repeats = last.map_or(0, |last| last.repeats + 1);
            self.attempts
                .insert(controller.clone(), Attempt { problems: problems.to_vec(), at: now, repeats });
            due.push(controller.clone());
        }
        Ok(due)
    }

    /// How long to wait before looking again.
    fn pause(&self, now: Instant) -> Duration {
        let after = |last: &Attempt| if now - last.at < FIRST_PAUSE { RESCAN_POLL } else { FIRST_PAUSE };
        self.attempts.values().map(after).min().unwrap_or(IDLE_POLL)
    }
}

pub struct Healer<'a> {
    devices: &'a Devices,
    schedule: Schedule,
    problems: Vec<Problem>,
}

impl<'a> Healer<'a> {
    /// `limit` is how long the node may differ without a break.
    pub fn new(devices: &'a Devices, limit: Option<Duration>) -> Self {
        Self { devices, schedule: Schedule { limit, ..Schedule::default() }, problems: Vec::new() }
    }

    /// Returns once the controllers and the kernel agree.
    pub fn heal(&mut self) -> anyhow::Result<()> {
        loop {
            let pause = self.poll()?;
            if self.problems.is_empty() {
                return Ok(());
            }
            thread::sleep(pause);
        }
    }

    /// Looks once, starts the rescans that are due, and says how long to wait before the next call.
    pub(super) fn poll(&mut self) -> anyhow::Result<Duration> {
        let problems: Vec<_> = self.devices.list()?.iter().flat_map(Controller::problems).collect();
        for new in problems.iter().filter(|problem| !self.problems.contains(problem)) {
            log_line(&new.text);
        }
        if problems.is_empty() && !self.problems.is_empty() {
            log_line("healed: the kernel shows what the controllers report");
        }
        self.problems = problems;
        for controller in self.schedule.due(&self.problems, Instant::now())? {
            match self.devices.rescan(&controller) {
                Ok(()) => log_line(format_args!("rescanning {controller}")),
                Err(error) => log_line(format_args!("cannot rescan {controller}: {error}")),
            }
        }
        Ok(self.schedule.pause(Instant::now()))
    }

    /// What differed at the last look, if anything did.
    pub(super) fn outstanding(&self) -> Option<String> {
        (!self.problems.is_empty()).then(|| Summary(&self.problems).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(controller: &str, what: &str) -> Problem {
        Problem { controller: controller.into(), text: format!("{controller} {what}") }
    }

    /// A schedule with a limit of 20 s, asked at times given in milliseconds.
    fn schedule() -> impl FnMut(u64, &[Problem]) -> Result<Vec<String>, Unhealed> {
        let start = Instant::now();
        let mut schedule = Schedule { limit: Some(Duration::from_secs(20)), ..Schedule::default() };
        move |millis, problems| schedule.due(problems, start + Duration::from_millis(millis))
    }

    #[test]
    fn a_rescan_that_changes_nothing_is_repeated_ever_more_slowly() {
        let mut due = schedule();
        let missing = [problem("nvme0", "missing")];
        let times = (0..16_000).step_by(25).filter(|&millis| !due(millis, &missing).unwrap().is_empty());
        assert_eq!(Vec::from_iter(times), [0, 250, 750, 1750, 3750, 7750, 11_750, 15_750]);
    }

    #[test]
    fn a_rescan_that_lands_and_leaves_a_fault_is_followed_at_once_on_that_controller_only() {
        let mut due = schedule();
        let other = problem("nvme1", "stale");
        assert_eq!(due(0, &[problem("nvme0", "reused"), other.clone()]).unwrap(), ["nvme0", "nvme1"]);
        assert_eq!(due(25, &[problem("nvme0", "missing"), other]).unwrap(), ["nvme0"]);
    }

    #[test]
    fn the_limit_runs_only_while_the_node_differs() {
        let mut due = schedule();
        let missing = [problem("nvme0", "missing")];
        due(0, &missing).unwrap();
        assert_eq!(due(30_000, &[]), Ok(vec![]));
        assert_eq!(due(3_600_000, &missing).unwrap(), ["nvme0"]);
        assert!(due(3_619_999, &missing).is_ok());
        assert!(due(3_620_000, &missing).is_err());
    }

    #[test]
    fn faults_that_keep_changing_do_not_put_off_the_limit() {
        let mut due = schedule();
        let drives = |what| Vec::from_iter((0..16).map(|drive| problem(&format!("nvme{drive}"), what)));
        due(0, &drives("reused")).unwrap();
        due(19_000, &drives("stale")).unwrap();
        assert_eq!(
            due(20_000, &drives("missing")).unwrap_err().to_string(),
            "nvme0 missing; nvme1 missing; 14 more problems; not healed in 20s"
        );
    }
}
