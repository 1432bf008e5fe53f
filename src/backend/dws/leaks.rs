//! Space that a rabbit says is in use and that no Servers accounts for.
//!
//! Subtracting one figure from the other would invent a leak whenever a job ends: NNF refreshes a
//! rabbit's free figure only when a link or a drive changes, never in step with the Servers. So each new
//! figure is compared once with all that the Servers said around that time, and the estimate moves only
//! as far as it must. Estimates are saved, because a new process cannot tell how old a figure is.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::model::{Allocation, Bytes, Holder, RabbitName};

/// How far apart a figure and the Servers may report the same change. NNF batches for two seconds.
const SKEW: Duration = Duration::from_secs(5);

/// What the Servers say of one rabbit. The truth lies between the two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub held: Bytes,
    /// Also counts what has been asked for and is not yet reported.
    pub claimed: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
struct Estimate {
    used: Bytes,
    leaked: Bytes,
}

#[derive(Debug, Default)]
struct Account {
    estimate: Option<Estimate>,
    /// Figures that wait for the Servers to catch up.
    pending: VecDeque<(Instant, Bytes)>,
    usage: Usage,
    /// Recent earlier usage, with the time at which each ended.
    history: VecDeque<(Instant, Usage)>,
}

#[derive(Debug, Default)]
pub struct Leaks {
    accounts: BTreeMap<RabbitName, Account>,
    file: PathBuf,
    /// What the file held, once it has been read.
    saved: Option<BTreeMap<RabbitName, Estimate>>,
    has_new_estimate: bool,
}

impl Leaks {
    pub fn kept_in(state_dir: &Path) -> Self {
        Self { file: state_dir.join("dws-leaks.json"), ..Self::default() }
    }

    pub fn account(&mut self, usage: HashMap<RabbitName, Usage>, now: Instant) {
        for rabbit in usage.keys() {
            self.accounts.entry(rabbit.clone()).or_default();
        }
        for (rabbit, account) in &mut self.accounts {
            account.record(usage.get(rabbit).copied().unwrap_or_default(), now);
        }
    }

    /// Takes a rabbit's own figure for its space in use.
    pub fn read(&mut self, rabbit: &str, used: Option<Bytes>, now: Instant) {
        let account = self.accounts.entry(rabbit.into()).or_default();
        match (used, account.estimate) {
            (Some(used), Some(estimate)) => {
                if used != account.pending.back().map_or(estimate.used, |(_, latest)| *latest) {
                    account.pending.push_back((now, used));
                }
            }
            (Some(used), None) => {
                let saved = self.saved.get_or_insert_with(|| load(&self.file).unwrap_or_default());
                let saved = saved.get(rabbit).copied().filter(|estimate| estimate.used == used);
                account.estimate = saved.or(Some(Estimate { used, leaked: used - account.usage.claimed }));
                self.has_new_estimate = true;
            }
            (None, _) => {
                account.pending.clear();
                self.has_new_estimate |= account.estimate.take().is_some();
            }
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.accounts.values().filter_map(|account| Some(account.pending.front()?.0 + SKEW)).min()
    }

    /// Takes in the figures that are due, and says whether there is any new estimate.
    pub fn settle(&mut self, now: Instant) -> bool {
        let is_news = std::mem::take(&mut self.has_new_estimate);
        let is_news = self.accounts.values_mut().fold(is_news, |any, account| account.settle(now) | any);
        if is_news && let Err(error) = self.save() {
            tracing::debug!("cannot write {}: {error}", self.file.display());
        }
        is_news
    }

    pub fn allocations(&self) -> impl Iterator<Item = Allocation> {
        self.estimates().filter(|(_, estimate)| estimate.leaked > Bytes::ZERO).map(|(rabbit, estimate)| {
            Allocation { holder: Holder::Other, rabbit, bytes: estimate.leaked, exclusive: Vec::new() }
        })
    }

    fn estimates(&self) -> impl Iterator<Item = (RabbitName, Estimate)> {
        self.accounts.iter().filter_map(|(rabbit, account)| Some((rabbit.clone(), account.estimate?)))
    }

    fn save(&mut self) -> io::Result<()> {
        let estimates = Some(self.estimates().collect());
        if self.saved != estimates {
            self.saved = estimates;
            let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
            let directory = self.file.parent().unwrap_or(&self.file);
            let draft = tempfile::Builder::new().permissions(readable).tempfile_in(directory)?;
            std::fs::write(&draft, serde_json::to_vec(&self.saved)?)?;
            draft.persist(&self.file)?;
        }
        Ok(())
    }
}

fn load(file: &Path) -> Option<BTreeMap<RabbitName, Estimate>> {
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

impl Account {
    fn record(&mut self, usage: Usage, now: Instant) {
        let oldest = self.pending.front().map_or(now, |(read, _)| *read);
        while self.history.pop_front_if(|(ended, _)| *ended + SKEW < oldest).is_some() {}
        if usage != self.usage {
            self.history.push_back((now, std::mem::replace(&mut self.usage, usage)));
        }
    }

    fn settle(&mut self, now: Instant) -> bool {
        let before = self.estimate;
        while let Some((read, used)) = self.pending.pop_front_if(|(read, _)| *read + SKEW <= now) {
            let around = self.history.iter().filter(|(ended, _)| *ended + SKEW >= read);
            let (least, most) = around
                .fold((self.usage.held, self.usage.claimed), |(least, most), (_, usage)| {
                    (least.min(usage.held), most.max(usage.claimed))
                });
            let leaked = self.estimate.map_or(Bytes::ZERO, |estimate| estimate.leaked);
            self.estimate = Some(Estimate { used, leaked: leaked.max(used - most).min(used - least) });
        }
        self.estimate != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum Report {
        Used(u64),
        Held(u64),
    }
    use Report::{Held, Used};

    /// The leak after each report, and at the end. Reports are given with their time in seconds.
    fn leaks_after(state_dir: &Path, reports: &[(u64, Report)]) -> Vec<u64> {
        let (mut leaks, start) = (Leaks::kept_in(state_dir), Instant::now());
        let mut seen = Vec::new();
        for (second, report) in reports.iter().map(|(at, report)| (*at, Some(report))).chain([(999, None)]) {
            let now = start + Duration::from_secs(second);
            while let Some(due) = leaks.due().filter(|due| *due <= now) {
                leaks.settle(due);
            }
            match report {
                Some(&Used(bytes)) => leaks.read("rabbit", Some(Bytes(bytes)), now),
                Some(&Held(bytes)) => {
                    let usage = Usage { held: Bytes(bytes), claimed: Bytes(bytes) };
                    leaks.account([("rabbit".into(), usage)].into(), now);
                }
                None => {}
            }
            leaks.settle(now);
            seen.push(leaks.allocations().map(|leak| leak.bytes.0).sum());
        }
        seen
    }

    #[test]
    fn a_leak_holds_steady_whichever_side_reports_a_job_first() {
        let state_dir = tempfile::tempdir().unwrap();
        let figure_first = [(0, Used(7)), (20, Used(107)), (21, Held(100)), (40, Used(7)), (41, Held(0))];
        assert_eq!(leaks_after(state_dir.path(), &figure_first), [7; 6]);
        let servers_first = [(0, Used(7)), (20, Held(100)), (21, Used(107)), (22, Held(0)), (40, Used(7))];
        assert_eq!(leaks_after(state_dir.path(), &servers_first), [7; 6]);
    }

    #[test]
    fn a_figure_that_outlives_its_job_is_no_leak_even_after_a_restart() {
        let state_dir = tempfile::tempdir().unwrap();
        assert_eq!(leaks_after(state_dir.path(), &[(0, Held(100)), (1, Used(100)), (60, Held(0))]), [0; 4]);
        assert_eq!(leaks_after(state_dir.path(), &[(0, Used(100))]), [0; 2]);
    }

    #[test]
    fn a_leak_is_found_and_let_go_beside_a_running_job() {
        let state_dir = tempfile::tempdir().unwrap();
        let reports = [(0, Held(100)), (1, Used(100)), (20, Used(130)), (40, Used(100))];
        assert_eq!(leaks_after(state_dir.path(), &reports), [0, 0, 0, 30, 0]);
    }
}
