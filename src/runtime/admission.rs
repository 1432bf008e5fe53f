//! Whether to accept a job at submission. It runs on the scheduler's own thread, so it is pure and quick.

use std::sync::LazyLock;

use crate::directive::{Refusal, Rules};
use crate::engine::Submission;
use crate::model::{Scheduler, Size, VolumeName};
use crate::placement::{self, Notice, Snapshot, Spec};

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Directives(Refusal),
    #[error("{0}")]
    Placement(placement::Refusal),
}

impl Rejection {
    /// For a scheduler that shows only one line.
    pub fn brief(&self) -> String {
        match self {
            Self::Directives(refusal) => refusal.brief(),
            other => other.to_string(),
        }
    }
}

/// Refuses only what is certain never to run, and gives what the owner of an accepted job should know. The
/// engine checks every job again, so with no snapshot a job whose directives are valid is accepted.
///
/// `may_have_changed` says which volumes a job may have created or destroyed since the snapshot was taken.
pub fn admit(
    job: &Submission,
    scheduler: Scheduler,
    rules: &Rules,
    snapshot: Option<&Snapshot>,
    may_have_changed: impl Fn(&VolumeName) -> bool,
) -> Result<Vec<Notice>, Rejection> {
    let spec = job.spec(scheduler, rules.validate(&job.source).map_err(Rejection::Directives)?);
    let Some(snapshot) = snapshot else { return Ok(Vec::new()) };
    snapshot.check(&spec, may_have_changed).map_err(Rejection::Placement)?;
    Ok(if let Size::Nodes(nodes) = spec.request.size { snapshot.notices(&spec, nodes) } else { Vec::new() })
}

/// Enough of a job to tell which volume it creates or destroys, even before the site's rules are known.
pub fn outline(job: &Submission, scheduler: Scheduler, rules: Option<&Rules>) -> Spec {
    static DEFAULT_RULES: LazyLock<Rules> = LazyLock::new(Rules::default);
    job.spec(scheduler, rules.unwrap_or_else(|| &DEFAULT_RULES).validate(&job.source).unwrap_or_default())
}
