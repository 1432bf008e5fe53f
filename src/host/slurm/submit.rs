//! `job_submit/lua`. It runs inside slurmctld with the job lock held, so it calls nothing and waits for nothing.

use super::enforce::shows_waiting;
use super::marker::{Marker, PREFIX};
use super::nodes::Wanted;
use super::snapshot::SnapshotFile;
use super::{number, settings};
use crate::directive::{Source, script_warnings};
use crate::engine::{Submission, now};
use crate::host::operator;
use crate::model::{JobId, Scheduler, Size, VolumeName};

/// Slurm's "unset" for a 32-bit field; one more is "unlimited".
const NO_VALUE: u32 = 0xffff_fffe;

pub(super) struct Description<'a> {
    script: &'a str,
    burst_buffer: &'a str,
    uid: u32,
    heterogeneous: bool,
    wanted: Wanted,
    /// The ids of the jobs that have ended, with spaces between. Given only on a second try, after a refusal.
    ended: &'a str,
}

impl<'a> Description<'a> {
    pub fn read(arguments: &[&'a str]) -> Option<Self> {
        let &[
            script,
            burst_buffer,
            uid,
            component,
            least,
            most,
            required,
            excluded,
            partitions,
            features,
            ended,
        ] = arguments
        else {
            return None;
        };
        let set = |text| number(text).filter(|value| *value < NO_VALUE);
        let wanted = Wanted {
            least: set(least),
            most: set(most),
            required: required.into(),
            excluded: excluded.into(),
            partitions: partitions.into(),
            features: features.into(),
            ..Wanted::default()
        };
        Some(Self {
            script,
            burst_buffer,
            uid: number(uid)?,
            heterogeneous: set(component).is_some(),
            wanted,
            ended,
        })
    }

    /// Whether `other` has ended, though the snapshot may not show it yet.
    fn has_seen_end(&self, other: JobId) -> bool {
        self.ended.split(' ').any(|id| id.parse() == Ok(other.0))
    }
}

/// The first line of the reply is the marker, or empty for a job without directives. The rest are warnings.
pub(super) fn submit(job: &Description) -> Result<String, String> {
    let mut warnings = script_warnings(job.script);
    let marker = match Source::of_job(Some(job.script), &[job.burst_buffer.into()]) {
        Some(source) => {
            warnings.extend(admit(job, &source)?);
            Marker { source, excluded: job.wanted.excluded.clone() }.line()
        }
        None if has_marker(job.script) => {
            return Err(format!(
                "remove the {PREFIX} line from the script: it is Warren's own, from an earlier job"
            ));
        }
        None => String::new(),
    };
    let warnings = warnings.iter().map(|warning| format!("\nwarren: {warning}"));
    Ok(std::iter::once(marker).chain(warnings).collect())
}

/// Among the lines that Slurm itself reads.
fn has_marker(script: &str) -> bool {
    script
        .lines()
        .take_while(|line| line.is_empty() || line.starts_with('#'))
        .any(|line| line.starts_with(PREFIX))
}

/// Refuses what is certain never to run. Gives what the owner should know.
fn admit(job: &Description, source: &Source) -> Result<Vec<String>, String> {
    if job.heterogeneous {
        return Err(
            "a heterogeneous job cannot have #DW directives; submit its components as separate jobs".into()
        );
    }
    if job.uid == 0 {
        return Err(
            "Slurm gives no burst buffer to root; submit a job with #DW directives as another user".into()
        );
    }
    let waits = |reason| Ok(vec![format!("the job is accepted, and is waiting for {reason}")]);
    let (config, rules) = match settings::load().and_then(|settings| Ok((settings.config, settings.rules?))) {
        Ok(loaded) => loaded,
        Err(reason) => return waits(reason),
    };
    let directives = rules.validate(source).map_err(|refusal| refusal.to_string())?;
    let spec =
        Submission::draft(job.uid, source.clone(), job.wanted.request()).spec(Scheduler::Slurm, directives);

    let (file, mut notices) = (SnapshotFile::in_state_dir(&config.state_dir), Vec::new());
    if let Some((snapshot, looked)) = file.read(now()) {
        let made_elsewhere =
            |name: &VolumeName| snapshot.abilities.shared_with_other_tools && !snapshot.knows(name);
        let unsure = |name: &VolumeName| {
            file.was_announced_since(name, looked)
                || snapshot.changers(name).any(|changer| job.has_seen_end(changer))
                || (spec.creates().is_none() && made_elsewhere(name))
        };
        snapshot.check(&spec, unsure).map_err(|refusal| refusal.to_string())?;
        if let Size::Nodes(nodes) = spec.request.size {
            notices = snapshot.notices(&spec, nodes).iter().map(ToString::to_string).collect();
        }
        let doubted = spec.volumes().filter(|name| {
            spec.creates().is_none() && made_elsewhere(name) && !file.was_announced_since(name, looked)
        });
        notices.extend(doubted.map(|name| {
            format!("no persistent volume {name} is known; the job is cancelled unless it has just been made")
        }));
    }
    if let Some(Err(error)) = spec.creates().or(spec.destroys()).map(|name| file.announce(name, now())) {
        tracing::warn!("cannot note a volume's name in state_dir: {error}");
    }
    Ok(notices)
}

/// Keeps an owner from undoing what Warren has done to a job.
pub(super) fn modify(
    uid: u32,
    burst_buffer: &str,
    comment: &str,
    changes_nodes: bool,
    begin_time: u32,
) -> Result<(), String> {
    if [0, operator()].contains(&uid) || !burst_buffer.starts_with(PREFIX) {
        Ok(())
    } else if changes_nodes {
        Err("Warren chooses the nodes of a job with #DW directives; cancel it and submit it again with your lists".into())
    } else if begin_time != 0 && shows_waiting(comment) {
        Err("Warren sets the start time of a job that is waiting for storage; use scontrol hold to delay it"
            .into())
    } else {
        Ok(())
    }
}
