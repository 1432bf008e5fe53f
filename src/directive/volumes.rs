//! What a back end demands of volumes beyond the ruleset, and would otherwise say only once the job is queued.

use std::collections::HashSet;

use super::advice;
use super::arguments::Draft;
use super::diagnostic::Report;
use super::text::{Word, listed, quoted};
use crate::model::{Bytes, FsType, Pool, parse_duration_with_unit};

/// A persistent volume's name becomes a Kubernetes label value.
const LONGEST_PERSISTENT_NAME: usize = 63;

pub fn check(drafts: &[Draft<'_>], pools: &[Pool], report: &mut Report) {
    let mut variables = HashSet::new();
    for draft in drafts {
        if matches!(draft.command, "jobdw" | "create_persistent") {
            check_type(draft, report);
            check_capacity(draft, pools, report);
            check_pool(draft, pools, report);
        }
        check_lifetime(draft, report);
        let names_volume =
            matches!(draft.command, "jobdw" | "create_persistent" | "persistentdw" | "destroy_persistent");
        let Some(name) = draft.value("name").filter(|_| names_volume) else { continue };
        check_name(name, draft.command != "jobdw", report);
        // A job that names an xfs volume twice waits for itself.
        if !variables.insert((draft.command, name.text.replace('-', "_"))) {
            let message = format!("{} is named by two {} directives", quoted(name.text), draft.command);
            report.fault(name, message, "remove the duplicate; a volume is named once, not twice");
        }
    }
    check_company(drafts, report);
}

fn check_type(draft: &Draft<'_>, report: &mut Report) {
    if let Some(kind) = draft.value("type").filter(|kind| kind.text.parse::<FsType>().is_err()) {
        let message =
            format!("type {} is in the site's ruleset, but Warren cannot place it", quoted(kind.text));
        report.fault(kind, message, "write type=xfs, gfs2, raw or lustre");
    }
}

fn check_lifetime(draft: &Draft<'_>, report: &mut Report) {
    if let Some(lifetime) =
        draft.value("lifetime").filter(|lifetime| parse_duration_with_unit(lifetime.text).is_none())
    {
        let message = format!("lifetime {} is not a length of time with its unit", quoted(lifetime.text));
        report.fault(lifetime, message, "write one like lifetime=30d or lifetime=12h");
    }
}

fn check_pool(draft: &Draft<'_>, pools: &[Pool], report: &mut Report) {
    let Some(word) = draft.value("type").filter(|_| !pools.is_empty()) else { return };
    let (Ok(kind), profile) = (word.text.parse::<FsType>(), draft.value("profile")) else { return };
    let bytes = draft.value("capacity").and_then(|capacity| parse_size::parse_size(capacity.text).ok());
    let Err(error) = Pool::choose(pools, kind, Bytes(bytes.unwrap_or(0)), profile.map(|word| word.text))
    else {
        return;
    };
    let serving: Vec<_> =
        pools.iter().filter(|pool| pool.serves(kind)).map(|pool| format!("profile={}", pool.name)).collect();
    match (serving.is_empty(), kind.is_sliced()) {
        (false, _) => report.fault(
            profile.unwrap_or(word),
            error.to_string(),
            format!("write {}", listed(&serving, "or")),
        ),
        (true, true) => report.fault(
            word,
            error.to_string(),
            "write type=shared, for one file system that all nodes share",
        ),
        (true, false) => {
            report.fault(word, error.to_string(), "write type=xfs, for a file system on each node")
        }
    }
}

fn check_capacity(draft: &Draft<'_>, pools: &[Pool], report: &mut Report) {
    let Some(capacity) = draft.value("capacity") else {
        // The profile of a standalone Lustre MGT forbids a capacity, and profiles are the site's.
        let may_be_mgt = pools.is_empty()
            && draft.written_value("type") == Some("lustre")
            && draft.written_value("profile").is_some();
        if draft.command == "create_persistent" && draft.written_value("capacity").is_none() && !may_be_mgt {
            let exception = if pools.is_empty() {
                "; only a lustre profile for a standalone MGT goes without"
            } else {
                ""
            };
            let help = format!("add capacity=10GiB{exception}");
            report.fault(draft.word, "create_persistent is missing capacity", help);
        }
        return;
    };
    let (problem, help) = match parse_size::parse_size(capacity.text) {
        Ok(0) => ("is zero", "ask for some space, such as capacity=10GiB"),
        // DWS counts bytes in a signed 64-bit integer.
        Ok(bytes) if i64::try_from(bytes).is_ok() => return,
        Ok(_) | Err(parse_size::Error::PosOverflow) => ("is too large", "ask for less than 8388608TiB"),
        Err(_) => ("is in the site's ruleset, but Warren cannot read it", "write one like capacity=10GiB"),
    };
    report.fault(capacity, format!("capacity {} {problem}", quoted(capacity.text)), help);
}

fn check_name(name: Word<'_>, is_persistent: bool, report: &mut Report) {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let problem = if name.text.is_empty() || !name.text.chars().all(is_plain) {
        "cannot be part of a variable's name".to_owned()
    } else if is_persistent && name.text.len() > LONGEST_PERSISTENT_NAME {
        format!("is too long: {LONGEST_PERSISTENT_NAME} characters at most")
    } else if is_persistent && name.text.ends_with('-') {
        "ends in a dash, which a persistent volume's cannot".to_owned()
    } else {
        return;
    };
    let start = &name.text[..name.text.floor_char_boundary(LONGEST_PERSISTENT_NAME - "dw-".len())];
    let right = Some(advice::name(start)).filter(|right| !right.is_empty()).unwrap_or("scratch".into());
    report.fault(name, format!("name {} {problem}", quoted(name.text)), format!("write name={right}"));
}

fn check_company(drafts: &[Draft<'_>], report: &mut Report) {
    let loners =
        drafts.iter().filter(|draft| matches!(draft.command, "create_persistent" | "destroy_persistent"));
    for draft in loners.filter(|_| drafts.len() > 1) {
        let message = format!("{} must be the job's only directive", draft.command);
        report.fault(
            draft.word,
            message,
            "move it to a separate job of its own; jobs wait for it in the order submitted",
        );
    }
    for draft in drafts.iter().filter(|draft| draft.command == "container").skip(1) {
        report.fault(
            draft.word,
            "a job may have only one container directive",
            "move this one to another job",
        );
    }
}
