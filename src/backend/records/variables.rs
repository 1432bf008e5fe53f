//! The variables that lead a job to its volumes, and the words that lead its owner there.

use std::path::PathBuf;

use super::record::{Use, WorkflowRecord};
use crate::directive::{Command, Directive};
use crate::lifecycle::Variables;

/// NNF's variables for a job. `view` gives the path of the volume of the directive at a position.
pub fn variables(
    namespace: &str,
    workflow: &str,
    directives: &[Directive],
    view: impl Fn(usize) -> PathBuf,
) -> Variables {
    let mut variables = Variables::from([
        ("DW_WORKFLOW_NAME".into(), workflow.into()),
        ("DW_WORKFLOW_NAMESPACE".into(), namespace.into()),
    ]);
    for (position, directive) in directives.iter().enumerate() {
        let path = view(position).display().to_string();
        let (prefix, name) = match directive.command() {
            Command::JobDw { name, kind, .. } => {
                variables.entry(format!("DW_JOB_{}", kind.name().to_uppercase())).or_insert(path.clone());
                ("DW_JOB", name)
            }
            Command::PersistentDw { name } => ("DW_PERSISTENT", name),
            _ => continue,
        };
        let list = variables.entry(format!("{prefix}S")).or_default();
        list.push_str(&format!("{}{name}:{path}", if list.is_empty() { "" } else { "," }));
        variables.insert(format!("{prefix}_{}", name.replace('-', "_")), path);
    }
    variables
}

/// Where each of a job's volumes is staged.
pub fn data_location(record: &WorkflowRecord, uses: &[Use], path: impl Fn(&Use) -> PathBuf) -> String {
    let place =
        |used: &Use| Some(format!("{} is in {}", record.volume_name(used.directive)?, path(used).display()));
    uses.iter().filter_map(place).collect::<Vec<_>>().join("; ")
}
