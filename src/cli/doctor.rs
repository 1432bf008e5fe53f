//! `warren doctor`

use std::process::ExitCode;

use super::client;
use super::output::{BAD, Format, GOOD, PENDING, yes_or_no};
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::Diagnosis;
use crate::host::slurm;
use crate::node::setup;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(format: Format) -> anyhow::Result<ExitCode> {
    let mut diagnosis = client::ask(&Query::Doctor).map_or_else(
        |error| Diagnosis {
            version: String::new(),
            ..Diagnosis::of(vec![format!("{error:#}").replace('\n', "; ")])
        },
        compare_versions,
    );
    let of_slurm = slurm::is_present().then(setup::slurm::mistakes).into_iter().flatten();
    for mistake in setup::flux::mistakes().into_iter().chain(of_slurm) {
        let list = if mistake.is_advice() { &mut diagnosis.advice } else { &mut diagnosis.problems };
        list.push(mistake.to_string());
    }
    format.print(&diagnosis, |Diagnosis { version, problems, advice }| {
        let line = |style, label, text: &str| format!("{style}{label}{style:#}: {}\n", printable(text));
        let ok = problems
            .is_empty()
            .then(|| line(GOOD, "ok", &format!("Warren {version} is loaded, and nothing is wrong")));
        let problems = problems.iter().map(|problem| line(BAD, "problem", problem));
        ok.into_iter()
            .chain(problems)
            .chain(advice.iter().map(|advice| line(PENDING, "advice", advice)))
            .collect()
    })?;
    Ok(yes_or_no(diagnosis.problems.is_empty()))
}

fn compare_versions(mut diagnosis: Diagnosis) -> Diagnosis {
    if diagnosis.version != VERSION {
        diagnosis.problems.push(format!(
            "this command is Warren {VERSION}, but the scheduler has {} loaded; load the plugin from its new path, \
             or restart warren.service and slurmctld",
            diagnosis.version
        ));
    }
    diagnosis
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_of_another_version_is_a_problem() {
        let problems = |version: &str| {
            compare_versions(Diagnosis { version: version.into(), ..Diagnosis::of(Vec::new()) }).problems
        };
        assert!(problems(VERSION).is_empty());
        assert!(problems("0.0.9")[0].contains("the scheduler has 0.0.9 loaded"));
    }
}
