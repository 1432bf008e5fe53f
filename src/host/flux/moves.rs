//! The next thing to do to a job, to bring its story into line with its ruling. Pure.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::jobspec::Ranks;
use super::story::{BANNER, DEPENDENCY, ENVIRONMENT_EVENT, EPILOG_TIMEOUT, Hold, MEMOS, Story};
use crate::directive::printable;
use crate::lifecycle::{Cause, Gate, NoteKind, Ruling, State};
use crate::model::{NodeSet, WorkflowName};

/// Flux cuts an exception's note at 1,024 bytes, and a cut note would never be seen to have been told.
const LONGEST_NOTE: usize = 1000;
const LONGEST_BANNER: usize = 200;
/// Each new reason lengthens the eventlog. Past this many, only `warren why` has the latest.
const MOST_BANNERS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Move {
    Raise {
        kind: &'static str,
        severity: i32,
        note: String,
    },
    Post {
        event: &'static str,
        context: Value,
    },
    AddDependency(String),
    RemoveDependency(String),
    /// Give it priority 0, at which the scheduler is not asked about it.
    Park,
    /// Also unparks it.
    Narrow(Ranks),
    FinishProlog {
        status: i32,
    },
    Keep(BTreeMap<String, Value>),
    FinishEpilog,
}

/// What the eventlog does not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Flags {
    pub parked: bool,
    pub keepsakes: Hold,
}

/// `steer` gives the ranks for a job that may have these nodes.
pub(super) fn next(
    story: &Story,
    flags: Flags,
    ruling: &Ruling,
    workflow: &WorkflowName,
    steer: impl FnOnce(Option<&NodeSet>) -> Ranks,
) -> Option<Move> {
    exception(story, ruling).or_else(|| memo(story, ruling, workflow)).or_else(|| match () {
        () if story.is_ending() => wind_up(story, flags, ruling),
        () if story.allocated => start(story, ruling),
        () => queue(story, flags, ruling, steer),
    })
}

fn clipped(text: &str, most: usize) -> String {
    let text = printable(text);
    text[..text.floor_char_boundary(most)].into()
}

fn exception(story: &Story, ruling: &Ruling) -> Option<Move> {
    let misplaced =
        if let Gate::Misplaced(reason) = &ruling.gate { Some(("dws-setup", 0, reason)) } else { None };
    let failure = ruling.failure.iter().map(|failure| (exception_type(failure.cause), 0, &failure.message));
    let notes = ruling.notes.iter().map(|note| match note.kind {
        NoteKind::LostNodes => ("dws-node-failure", 1, &note.text),
        NoteKind::Remark => ("dws", 1, &note.text),
    });
    failure.chain(misplaced).chain(notes).find_map(|(kind, severity, note)| {
        let note = clipped(note, LONGEST_NOTE);
        (!story.told.contains(&note)).then_some(Move::Raise { kind, severity, note })
    })
}

/// flux-coral2's.
fn exception_type(cause: Cause) -> &'static str {
    match cause {
        Cause::Refused => "dws",
        Cause::Misplaced => "dws-setup",
        Cause::BackendError | Cause::WorkflowDeleted => "exception",
        Cause::Timeout(State::PostRun | State::DataOut | State::Teardown) => "rabbit-timeout",
        Cause::Timeout(_) => "dws-timeout",
        Cause::PrologTimeout => "prolog-timeout",
        Cause::TeardownAfter => "teardown-timeout",
        Cause::Released => EPILOG_TIMEOUT,
    }
}

fn memo(story: &Story, ruling: &Ruling, workflow: &WorkflowName) -> Option<Move> {
    // While a dependency holds the job, its banner says why.
    let reason = ruling
        .waiting
        .as_ref()
        .filter(|_| story.dependency != Hold::Open)
        .map(|reason| clipped(reason, LONGEST_NOTE));
    let [.., shown_rabbits] = &story.memos;
    let wanted =
        [Some(&**workflow), reason.as_deref(), ruling.rabbits.as_deref().or(shown_rabbits.as_deref())];
    let context: Map<_, _> = (MEMOS.into_iter().zip(wanted).zip(&story.memos))
        .filter(|((_, wanted), shown)| *wanted != shown.as_deref())
        .map(|((key, wanted), _)| (key.into(), json!(wanted)))
        .collect();
    (!context.is_empty()).then(|| Move::Post { event: "memo", context: context.into() })
}

fn queue(
    story: &Story,
    flags: Flags,
    ruling: &Ruling,
    steer: impl FnOnce(Option<&NodeSet>) -> Ranks,
) -> Option<Move> {
    if let Gate::Schedule(nodes) = &ruling.gate {
        let ranks = steer(nodes.as_ref());
        if flags.parked || story.ranks != ranks {
            return Some(Move::Narrow(ranks));
        }
        let ours = story
            .banners
            .first()
            .cloned()
            .or_else(|| (story.dependency == Hold::Open).then(|| DEPENDENCY.into()));
        return ours.map(Move::RemoveDependency);
    }
    match story.dependency {
        Hold::Unopened if !story.left_depend => Some(Move::AddDependency(DEPENDENCY.into())),
        Hold::Open => banner(story, ruling.waiting.as_deref()),
        Hold::Unopened | Hold::Closed => (!flags.parked).then_some(Move::Park),
    }
}

fn banner(story: &Story, reason: Option<&str>) -> Option<Move> {
    let wanted = reason.map(|reason| format!("{BANNER}{}", clipped(reason, LONGEST_BANNER)));
    // Trailing spaces make a name new without changing how it reads.
    let is_wanted =
        |banner: &String| wanted.as_deref().is_some_and(|wanted| banner.trim_end() == wanted.trim_end());
    match story.banners.first() {
        Some(shown) => (!is_wanted(shown)).then(|| Move::RemoveDependency(shown.clone())),
        None => wanted.filter(|_| story.banners_used < MOST_BANNERS).map(|banner| {
            Move::AddDependency(banner.trim_end().to_owned() + &" ".repeat(story.banners_used))
        }),
    }
}

fn start(story: &Story, ruling: &Ruling) -> Option<Move> {
    match &ruling.gate {
        _ if story.prolog != Hold::Open => None,
        Gate::Run(_) if story.environment_posted => Some(Move::FinishProlog { status: 0 }),
        Gate::Run(variables) => {
            Some(Move::Post { event: ENVIRONMENT_EVENT, context: json!({ "variables": variables }) })
        }
        _ => None,
    }
}

fn wind_up(story: &Story, flags: Flags, ruling: &Ruling) -> Option<Move> {
    match (&ruling.gate, story.prolog, story.epilog) {
        // The two share one counter, so the prolog holds the nodes only if there is no epilog to.
        (Gate::Release(_), Hold::Open, _) | (_, Hold::Open, Hold::Open) => {
            Some(Move::FinishProlog { status: 1 })
        }
        (Gate::Release(keepsakes), _, Hold::Open) => match flags.keepsakes {
            Hold::Unopened if !keepsakes.is_empty() => Some(Move::Keep(keepsakes.clone())),
            Hold::Open => None,
            Hold::Unopened | Hold::Closed => Some(Move::FinishEpilog),
        },
        _ => None,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::story::tests::{CANCEL, IN_PROLOG, story};
    use super::*;
    use crate::lifecycle::Failure;

    const MEMO: &str = r#"memo {"rabbit_workflow": "w"}"#;

    /// On eight nodes.
    pub fn exactly(nodes: Option<&NodeSet>) -> Ranks {
        nodes.map(|nodes| Ranks::of(nodes, &NodeSet::first(8))).unwrap_or_default()
    }

    fn next_after(events: &[&str], parked: bool, ruling: impl Into<Ruling>) -> Option<Move> {
        let flags = Flags { parked, ..Flags::default() };
        next(&story(&[&[MEMO], events].concat()), flags, &ruling.into(), &"w".into(), exactly)
    }

    #[test]
    fn a_job_is_narrowed_before_it_is_let_go() {
        let ranks: NodeSet = "4-7".parse().unwrap();
        let gate = || Gate::Schedule(Some(ranks.clone()));
        let mut events = vec!["dependency-add dws-create"];
        assert_eq!(next_after(&events, false, gate()), Some(Move::Narrow(Ranks::Only(ranks.clone()))));
        events.push(r#"jobspec-update {"attributes.system.constraints": {"and": [{"ranks": ["4-7"]}]}}"#);
        assert_eq!(next_after(&events, false, gate()), Some(Move::RemoveDependency(DEPENDENCY.into())));
    }

    #[test]
    fn a_job_that_may_go_anywhere_keeps_its_jobspec() {
        let released = Some(Move::RemoveDependency(DEPENDENCY.into()));
        assert_eq!(next_after(&["dependency-add dws-create"], false, Gate::Schedule(None)), released);
    }

    #[test]
    fn a_job_past_its_dependency_is_parked_and_unparked() {
        assert_eq!(next_after(&IN_PROLOG[..3], false, Gate::Hold), Some(Move::Park));
        assert_eq!(next_after(&IN_PROLOG[..3], true, Gate::Hold), None);
        assert_eq!(
            next_after(&IN_PROLOG[..3], true, Gate::Schedule(None)),
            Some(Move::Narrow(Ranks::default()))
        );
    }

    #[test]
    fn a_reason_that_comes_back_gets_a_new_name() {
        let events = [
            "dependency-add dws-create",
            "dependency-add dw: waiting for x",
            "dependency-remove dw: waiting for x",
        ];
        assert_eq!(
            next_after(&events, false, Ruling::on_hold("x")),
            Some(Move::AddDependency("dw: waiting for x ".into()))
        );
    }

    #[test]
    fn a_prolog_and_an_epilog_are_each_finished_once() {
        let release = || Gate::Release(BTreeMap::new());
        let mut events = [&IN_PROLOG[..], &[CANCEL, "epilog-start dws-epilog"]].concat();
        assert_eq!(next_after(&events, false, Gate::Occupy), Some(Move::FinishProlog { status: 1 }));
        events.push("prolog-finish dws-setup");
        assert_eq!(next_after(&events, false, Gate::Occupy), None);
        assert_eq!(next_after(&events, false, release()), Some(Move::FinishEpilog));
        events.push("epilog-finish dws-epilog");
        assert_eq!(next_after(&events, false, release()), None);
    }

    #[test]
    fn with_no_epilog_the_prolog_holds_the_nodes_until_release() {
        assert_eq!(next_after(&[&IN_PROLOG[..], &[CANCEL]].concat(), false, Gate::Occupy), None);
    }

    #[test]
    fn a_long_failure_is_raised_once() {
        let failure = Some(Failure { cause: Cause::Refused, message: "é".repeat(2000) });
        let ruling = || Ruling { failure: failure.clone(), ..Gate::Occupy.into() };
        let Some(Move::Raise { note, severity: 0, .. }) = next_after(&[], false, ruling()) else {
            panic!("not raised")
        };
        let raised = format!("exception {}", json!({ "severity": 0, "note": note }));
        assert_eq!(next_after(&[&raised], false, ruling()), None);
    }
}
