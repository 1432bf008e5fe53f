//! What `warren doctor` checks of Slurm's own set-up.

use std::time::Duration;

use super::command::{field, run};
use super::session::HEARTBEAT;
use super::snapshot::{STALE, SnapshotFile};
use crate::config::{Config, Timeout};
use crate::engine::{Settings, now};
use crate::model::{Moment, Span};

pub(super) fn problems(settings: &Settings) -> Vec<String> {
    let last_pass = SnapshotFile::in_state_dir(&settings.config.state_dir).stamped(HEARTBEAT);
    match run("scontrol", &["show", "config"])
        .and_then(|config| Ok(config + &run("scontrol", &["show", "burst"])?))
    {
        Ok(shown) => problems_in(&shown, &settings.config, last_pass, now()),
        Err(error) => vec![error],
    }
}

fn problems_in(shown: &str, config: &Config, last_pass: Option<Moment>, now: Moment) -> Vec<String> {
    let mut problems = Vec::new();
    if last_pass.is_none_or(|last| now.since(last) > STALE) {
        let when = last_pass.map_or("has never finished".into(), |last| {
            format!("last finished {} ago", Span(now.since(last)))
        });
        problems.push(format!(
            "`warren reconcile` {when}, so waiting jobs will not move; start warren-reconcile.timer"
        ));
    }
    let has = |key, word| field(shown, key).is_some_and(|value| value.split(',').any(|found| found == word));
    if !has("JobSubmitPlugins", "lua") {
        problems.push("JobSubmitPlugins in slurm.conf lacks lua, so #DW lines are ignored".into());
    }
    if field(shown, "TaskProlog").is_none_or(|path| path == "(null)") {
        problems.push("TaskProlog is not set in slurm.conf, so tasks will not get their variables".into());
    }
    if !has("Flags", "TeardownFailure") {
        problems.push("Flags in burst_buffer.conf lacks TeardownFailure, so a failed copy-out leaves its job in the queue".into());
    }
    let sum = |limits: &[Timeout]| {
        limits.iter().filter_map(|limit| limit.0).fold(Duration::ZERO, Duration::saturating_add)
    };
    let starting = sum(&[config.setup_timeout, config.prolog_timeout, config.prerun_timeout]);
    let other = starting.max(sum(&[config.postrun_timeout])).max(sum(&[config.teardown_timeout]));
    for (key, ours) in [("OtherTimeout", other), ("StageOutTimeout", sum(&[config.copy_timeout]))] {
        let theirs = field(shown, key).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
        if let Some(theirs) = theirs.filter(|theirs| *theirs <= ours) {
            let (theirs, ours) = (theirs.as_secs(), ours.as_secs());
            problems.push(format!("{key} in burst_buffer.conf is {theirs} s, which would cut short Warren's own {ours} s; raise it"));
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str = "JobSubmitPlugins        = site,lua\nTaskProlog              = /etc/task-prolog\n\
                         Name=lua\n  Flags=TeardownFailure\n  StageOutTimeout=86400 OtherTimeout=86400\n";

    #[test]
    fn a_sound_cluster_has_no_problems() {
        assert_eq!(problems_in(SOUND, &Config::default(), Some(Moment(0)), Moment(5000)), [""; 0]);
    }

    #[test]
    fn a_stopped_timer_and_a_short_timeout_are_noticed() {
        let shown = SOUND.replace("OtherTimeout=86400", "OtherTimeout=300");
        let problems = problems_in(&shown, &Config::default(), Some(Moment(0)), Moment(300_000));
        assert!(
            problems[0].contains("last finished 5m ago") && problems[1].contains("OtherTimeout"),
            "{problems:?}"
        );
    }
}
