//! `warren doctor`

use std::process::ExitCode;

use super::client;
use super::output::{BAD, Format, GOOD, yes_or_no};
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::Diagnosis;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(format: Format) -> anyhow::Result<ExitCode> {
    let diagnosis = client::ask(&Query::Doctor).map_or_else(
        |error| Diagnosis {
            version: String::new(),
            problems: vec![format!("{error:#}").replace('\n', "; ")],
        },
        compare_versions,
    );
    format.print(&diagnosis, |diagnosis| match diagnosis.problems.as_slice() {
        [] => format!("{GOOD}ok{GOOD:#}: Warren {} is loaded, and nothing is wrong", diagnosis.version),
        problems => {
            problems.iter().map(|problem| format!("{BAD}problem{BAD:#}: {}\n", printable(problem))).collect()
        }
    })?;
    Ok(yes_or_no(diagnosis.problems.is_empty()))
}

fn compare_versions(mut diagnosis: Diagnosis) -> Diagnosis {
    if diagnosis.version != VERSION {
        diagnosis.problems.push(format!(
            "this command is Warren {VERSION}, but the scheduler has {} loaded; load the plugin from its new path, \
             or restart slurmctld",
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
            compare_versions(Diagnosis { version: version.into(), problems: Vec::new() }).problems
        };
        assert!(problems(VERSION).is_empty());
        assert!(problems("0.0.9")[0].contains("the scheduler has 0.0.9 loaded"));
    }
}
