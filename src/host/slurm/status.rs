//! `scontrol show bbstat`: the way from a user's command to a process with SlurmUser's rights.

use std::fmt::Write;
use std::path::Path;

use super::command::{field, run, run_with};
use super::marker::{decode, encode};
use super::session::Session;
use super::{checkup, number};
use crate::directive::printable;
use crate::engine::{Focus, Query};
use crate::host::wire::Response;
use crate::lifecycle::Job;
use crate::model::JobId;

/// Followed by a MUNGE credential that holds the query.
const SIGNED: &str = "warren-signed";
/// Followed by the query, for a cluster without MUNGE, where Slurm itself must vouch for the caller.
const PLAIN: &str = "warren-plain";
const ANSWER: &str = "warren-answer ";

/// Whether this machine is part of a Slurm cluster. Without a configuration, Slurm's commands search DNS.
pub fn is_present() -> bool {
    let has_file = || {
        ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"].iter().any(|path| Path::new(path).exists())
    };
    std::env::var_os("SLURM_CONF").is_some() || std::env::var_os("SLURM_JOB_ID").is_some() || has_file()
}

/// The options that point MUNGE's commands at Slurm's socket, or `None` if Slurm does not use MUNGE.
fn munge_options() -> Result<Option<Vec<String>>, String> {
    let config = run("scontrol", &["show", "config"])?;
    let socket = field(&config, "AuthInfo")
        .and_then(|info| info.split(',').find_map(|option| option.strip_prefix("socket=")));
    let options = socket.map(|socket| format!("--socket={socket}")).into_iter().collect();
    Ok((field(&config, "AuthType") == Some("auth/munge")).then_some(options))
}

fn munge(program: &str, options: &[String], input: &str) -> Result<String, String> {
    run_with(program, &options.iter().map(String::as_str).collect::<Vec<_>>(), input)
}

/// The caller's side.
pub fn ask(query: &Query) -> Result<Response, String> {
    let words = match munge_options()? {
        Some(options) => format!("{SIGNED} {}", munge("munge", &options, &encode(query))?.trim()),
        None => format!("{PLAIN} {}", encode(query)),
    };
    // On standard input, where no other user can see the credential and spend it first.
    let shown = run_with("scontrol", &[], &format!("show bbstat {words}\n"))?;
    let answer = shown.lines().find_map(|line| line.split_once(ANSWER)).map(|(_, answer)| answer);
    answer
        .and_then(|answer| serde_json::from_str(answer).ok())
        .ok_or_else(|| "Slurm's burst buffer plugin is not Warren".into())
}

/// The hook's side. From 23.02, Slurm puts the caller's uid and gid before the caller's words.
pub(super) fn serve(words: &[&str]) -> String {
    let request = match words {
        [.., SIGNED, credential] => verified(credential),
        [uid, _, PLAIN, query] => vouched_for(uid, query),
        [.., "workflow", job] => return public_listing(number(job)),
        _ => return public_listing(None),
    };
    let response = request.map_or_else(Response::Error, |(caller, query)| respond(caller, query));
    format!("{ANSWER}{}\n", serde_json::to_string(&response).unwrap_or_default())
}

fn query(word: &str) -> Result<Query, String> {
    decode(word).ok_or_else(|| format!("Warren {} does not know that query", env!("CARGO_PKG_VERSION")))
}

fn verified(credential: &str) -> Result<(u32, Query), String> {
    let mut options = munge_options()?.ok_or("this cluster does not use MUNGE")?;
    options.extend(["--numeric".into(), "--keys=UID".into()]);
    let decoded = munge("unmunge", &options, credential)?;
    match decoded.split_whitespace().collect::<Vec<_>>()[..] {
        ["UID:", uid, payload] => Ok((number(uid).ok_or("MUNGE gave no uid")?, query(payload)?)),
        _ => Err("the credential holds no query".into()),
    }
}

/// Before 23.02, what looks like a uid is just another of the caller's words.
fn vouched_for(uid: &str, word: &str) -> Result<(u32, Query), String> {
    let version = run("scontrol", &["--version"])?;
    let year = version.split([' ', '.']).find_map(number);
    let uid = number(uid).filter(|_| year.is_some_and(|year| year >= 23));
    Ok((uid.ok_or("this Slurm does not say who is asking, so a MUNGE credential is needed")?, query(word)?))
}

fn respond(caller: u32, query: Query) -> Response {
    let answered = || {
        if let Query::Environment { job } = &query
            && let Ok(id) = job.parse()
        {
            return Ok(Session::open(Focus::Following(JobId(id)))?.ask(caller, query.clone())?.into());
        }
        let mut session = Session::open(Focus::Everything)?;
        session.pass()?;
        let mut response = Response::from(session.ask(caller, query.clone())?);
        match query {
            Query::Doctor => response.add_problems(checkup::problems(session.setting())),
            _ if query.changes_something() => session.pass()?,
            _ => {}
        }
        Ok(response)
    };
    answered().unwrap_or_else(|reason: String| Response::in_outage(&query, &reason))
}

/// For a caller who is not known: no more than `squeue` shows to anyone.
fn public_listing(only: Option<u32>) -> String {
    let listed = Session::open(Focus::Everything).and_then(|mut session| {
        session.look(None)?;
        let mut listing = format!("{:<14}{:<10}REASON\n", "JOBID", "STATE");
        let is_wanted = |job: &&Job| only.is_none_or(|id| job.ask().id == JobId(id.into()));
        for job in session.engine().jobs().filter(is_wanted) {
            let reason = session.engine().ruling(job.ask().id).waiting.unwrap_or_default();
            let _ = writeln!(listing, "{:<13} {:<9} {}", job.ask().label, job.state(), printable(&reason));
        }
        Ok(listing)
    });
    listed.unwrap_or_else(|reason| format!("Jobs with #DW directives are waiting for {reason}\n"))
}
