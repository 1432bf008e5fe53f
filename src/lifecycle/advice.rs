//! What the owner of a job that has gone wrong should do next.

use std::time::Duration;

use super::{Cause, Job, Phase};

impl Job {
    /// What its owner can do. `keep` is how long a failed copy-out is kept.
    pub fn advice(&self, keep: Option<Duration>) -> Option<String> {
        let label = &self.spec().label;
        let advice = match (self.phase, self.current_failure().map(|failure| failure.cause)) {
            (Phase::Kept(_), _) => {
                let (expiry, abandoning) = match self.has_results_in_scratch() {
                    true => ("the data is deleted", "deletes the data now"),
                    false => {
                        ("the copy-out is given up", "frees the persistent volume, which keeps the data")
                    }
                };
                let deadline = keep
                    .map(|keep| format!(" before {}, when {expiry}", self.since + keep))
                    .unwrap_or_default();
                format!(
                    "mend the cause and run `warren copy-out retry {label}`{deadline}; `warren copy-out abandon {label}` {abandoning}"
                )
            }
            _ if self.is_stuck() => {
                "nothing is needed of you; an administrator sees this in `warren doctor`".into()
            }
            (_, Some(Cause::Refused)) => {
                "change the job and submit it again; `warren plan` tries it without submitting".into()
            }
            (_, Some(Cause::Misplaced)) => "submit it again; nothing was mounted".into(),
            (_, Some(Cause::BackendError)) if !self.ran => {
                "mend the cause if it is yours, and submit the job again".into()
            }
            (_, Some(_)) if !self.ran => "submit it again, and tell an administrator if this recurs".into(),
            _ => return None,
        };
        Some(advice)
    }
}
