//! What a Flux job's eventlog tells a node. Pure, and it can be read again from the start.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::lifecycle::Variables;
use crate::model::hostlist;

#[derive(Debug, Default)]
pub struct Eventlog {
    /// Every prolog starts in the same commit as this, so from here on `has_storage` is settled.
    pub allocated: bool,
    pub has_storage: bool,
    /// Warren's prolog is still open.
    pub setting_up: bool,
    /// Present once the mounts are ready.
    pub variables: Option<Variables>,
    /// The hostlists of nodes that failed to mount, and that the job goes on without.
    dropped: BTreeSet<String>,
    /// The job has finished, or a fatal exception has ended it.
    pub ended: bool,
    /// Warren's epilog is still open. It starts in the same commit as `ended`, or never.
    pub tearing_down: bool,
}

#[derive(Deserialize)]
struct Event {
    name: String,
    #[serde(default)]
    context: Context,
}

#[derive(Default, Deserialize)]
struct Context {
    description: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    severity: Option<u8>,
    note: Option<String>,
    variables: Option<Variables>,
}

impl Eventlog {
    /// Takes one line of `flux job eventlog --format=json`. Other plugins' events may have any shape.
    pub fn read(&mut self, line: &str) {
        let Ok(Event { name, context }) = serde_json::from_str(line) else { return };
        match (name.as_str(), context.description.as_deref()) {
            ("alloc", _) => self.allocated = true,
            ("prolog-start", Some("dws-setup")) => (self.has_storage, self.setting_up) = (true, true),
            ("prolog-finish", Some("dws-setup")) => self.setting_up = false,
            ("dws_environment", _) => self.variables = Some(context.variables.unwrap_or_default()),
            ("exception", _) if context.severity == Some(0) => self.ended = true,
            ("exception", _) if context.kind.as_deref() == Some("dws-node-failure") => {
                self.dropped.extend(context.note);
            }
            ("finish", _) => self.ended = true,
            ("epilog-start", Some("dws-epilog")) => self.tearing_down = true,
            ("epilog-finish", Some("dws-epilog")) => self.tearing_down = false,
            _ => {}
        }
    }

    pub fn awaits_mounts(&self) -> bool {
        self.setting_up && self.variables.is_none() && !self.ended
    }

    pub fn has_dropped(&self, node: &str) -> bool {
        self.dropped.iter().flat_map(|list| hostlist::expand(list)).flatten().any(|name| name == node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(lines: &[&str]) -> Eventlog {
        let mut log = Eventlog::default();
        lines.iter().for_each(|line| log.read(line));
        log
    }

    #[test]
    fn other_plugins_events_say_nothing_about_storage() {
        let log = after(&[
            r#"{"name": "alloc"}"#,
            r#"{"name": "prolog-start", "context": {"description": "job-manager.prolog"}}"#,
            r#"{"name": "memo", "context": {"description": "dws-setup", "variables": 3}}"#,
            r#"{"name": "epilog-start", "context": {"description": "job-manager.epilog"}}"#,
        ]);
        assert!(log.allocated && !log.has_storage && log.variables.is_none() && !log.tearing_down);
    }

    #[test]
    fn a_job_goes_on_without_the_nodes_that_it_could_spare() {
        let log = after(&[
            r#"{"name": "exception", "context": {"type": "dws-node-failure", "severity": 1, "note": "n[2-3]"}}"#,
        ]);
        assert_eq!(["n1", "n3"].map(|node| log.has_dropped(node)), [false, true]);
    }

    #[test]
    fn the_wait_for_mounts_ends_however_warrens_prolog_does() {
        let start = r#"{"name": "prolog-start", "context": {"description": "dws-setup"}}"#;
        assert!(after(&[start]).awaits_mounts());
        for end in [
            r#"{"name": "dws_environment", "context": {"variables": {}}}"#,
            r#"{"name": "exception", "context": {"severity": 0}}"#,
            r#"{"name": "prolog-finish", "context": {"description": "dws-setup"}}"#,
        ] {
            assert!(!after(&[start, end]).awaits_mounts(), "{end}");
        }
    }

    #[test]
    fn only_a_fatal_exception_ends_a_job() {
        let fatal = r#"{"name": "exception", "context": {"severity": 0}}"#;
        let mild = r#"{"name": "exception", "context": {"severity": 1}}"#;
        assert!(!after(&[mild]).ended);
        assert!(after(&[fatal, mild]).ended);
    }
}
