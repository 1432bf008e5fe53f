//! Reads the jobspecs and events that Flux owns, one key at a time, so that what cannot be read spoils nothing else.

use std::borrow::Cow;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use super::ffi::{Json, job_label, parse_job_id};
use super::history::Event;
use super::jobspec::{is_within, saturated};
use crate::directive::Source;
use crate::model::{JobId, OutputFile, TooDeep};

#[derive(Debug, thiserror::Error)]
pub enum AttributeError {
    #[error("the dw attribute must be a string of #DW directives, or a list of such strings")]
    Directives,
    #[error("dw_failure_tolerance must be a whole number of nodes, 0 or more")]
    Tolerance,
    #[error("the job's resources are nested too deeply to be read")]
    Resources,
    #[error(transparent)]
    Constraints(#[from] TooDeep),
}

pub(super) fn system(jobspec: Json<'_>) -> Json<'_> {
    jobspec.get(c"attributes").get(c"system")
}

pub(super) fn script(jobspec: Json<'_>) -> Option<Cow<'_, str>> {
    system(jobspec).get(c"files").get(c"script").get(c"data").text()
}

/// `None` for a job without directives.
pub(super) fn source(jobspec: Json) -> Result<Option<Source>, AttributeError> {
    let dw = system(jobspec).get(c"dw");
    let listed = || dw.parse::<Option<Vec<String>>>().map_err(|_| AttributeError::Directives);
    let attribute = dw.text().map_or_else(listed, |text| Ok(Some(vec![text.into()])))?;
    Ok(Source::of_job(script(jobspec).as_deref(), &attribute.unwrap_or_default()))
}

/// `None` if it has none, or if only its shell can work out the name.
pub(super) fn output(jobspec: Json, id: JobId) -> Option<OutputFile> {
    let streams = system(jobspec).get(c"shell").get(c"options").get(c"output");
    let template: String =
        [c"stderr", c"stdout"].into_iter().find_map(|it| streams.get(it).get(c"path").read())?;
    let name: Option<String> = system(jobspec).get(c"job").get(c"name").read();
    let (directory, job): (PathBuf, _) = (system(jobspec).get(c"cwd").read()?, job_label(id));
    let path = |f58: &str| {
        let values = [
            ("id", f58),
            ("jobid", f58),
            ("id.f58", f58),
            ("id.f58plain", &job),
            ("id.dec", &id.to_string()),
        ];
        let tags = values.into_iter().chain(name.as_deref().map(|name| ("name", name)));
        let path =
            tags.fold(template.clone(), |path, (tag, value)| path.replace(&format!("{{{{{tag}}}}}"), value));
        (!path.contains("{{")).then(|| directory.join(path).display().to_string())
    };
    Some(OutputFile { paths: vec![path(&job)?, path(&job.replacen('f', "ƒ", 1))?], job })
}

pub(super) fn tolerance(jobspec: Json) -> Result<u32, AttributeError> {
    let nodes = system(jobspec).get(c"dw_failure_tolerance").parse::<Option<u64>>();
    Ok(nodes.map_err(|_| AttributeError::Tolerance)?.map_or(0, saturated))
}

pub(super) fn resources(jobspec: Json) -> Result<Value, AttributeError> {
    jobspec.get(c"resources").parse().map_err(|_| AttributeError::Resources)
}

pub(super) fn constraints(jobspec: Json, most_levels: usize) -> Result<Value, TooDeep> {
    let constraints = system(jobspec).get(c"constraints").parse().ok();
    constraints.filter(|constraints| is_within(constraints, most_levels)).ok_or(TooDeep)
}

/// The jobs that it depends on by a scheme that begins with `prefix`.
pub(super) fn parents(jobspec: Json, prefix: &str) -> Vec<JobId> {
    #[derive(Deserialize)]
    struct Dependency {
        scheme: String,
        value: String,
    }
    let dependencies = system(jobspec).get(c"dependencies").items().filter_map(Json::read::<Dependency>);
    dependencies.filter(|it| it.scheme.starts_with(prefix)).filter_map(|it| parse_job_id(&it.value)).collect()
}

/// An owner's memo can be too deep to read, and is copied into `alloc`. Warren needs neither of those contexts.
pub(super) fn event(entry: Json) -> Option<Event> {
    let context = entry.get(c"context").read().unwrap_or_default();
    Some(Event {
        timestamp: entry.get(c"timestamp").read()?,
        name: entry.get(c"name").text()?.into(),
        context,
    })
}
