//! `scontrol show bbstat`: the way from a user's command to a process with SlurmUser's rights.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::command::{field, run, run_with};
use super::desk::Desk;
use super::marker::{decode, encode};
use super::session::Session;
use super::{checkup, listing, number, settings};
use crate::engine::{Focus, Query};
use crate::host::wire::Response;
use crate::model::{JobId, Span};

/// Followed by a MUNGE credential that holds the query.
const SIGNED: &str = "warren-signed";
/// Followed by the query, for a cluster without MUNGE, where Slurm itself must vouch for the caller.
const PLAIN: &str = "warren-plain";
/// Followed by a ticket.
const COLLECT: &str = "warren-collect";
const ANSWER: &str = "warren-answer ";
const WHO_IS_ASKING: &str = "this Slurm does not say who is asking, so a MUNGE credential is needed";
/// Less than a MUNGE credential lasts, and more than a back end takes to answer or to give up.
const PATIENCE: Duration = Duration::from_secs(240);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Ticket(String),
    /// Send the same words again.
    Again,
    /// What Warren is waiting for, without which it cannot even take the request.
    Outage(String),
    Done(Response),
}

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
    let mut words = match munge_options()? {
        Some(options) => format!("{SIGNED} {}", munge("munge", &options, &encode(query))?.trim()),
        None => format!("{PLAIN} {}", encode(query)),
    };
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        // On standard input, where no other user can see the credential or the ticket and spend it first.
        let shown = run_with("scontrol", &[], &format!("show bbstat {words}\n"))?;
        let reply = shown.lines().find_map(|line| serde_json::from_str(line.split_once(ANSWER)?.1).ok());
        match reply.ok_or("Slurm's burst buffer plugin is not Warren")? {
            Reply::Ticket(ticket) => words = format!("{COLLECT} {ticket}"),
            Reply::Again => {}
            Reply::Outage(reason) => return Ok(Response::in_outage(query, &reason)),
            Reply::Done(response) => return Ok(response),
        }
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(25), Duration::from_secs(1)));
    }
    Err(format!("Warren on Slurm's controller did not answer in {}", Span(PATIENCE)))
}

/// The hook's side, which must not call Slurm or wait for anything: see [`Desk`].
pub(super) fn serve(words: &[&str]) -> String {
    let reply = match words {
        [.., SIGNED | PLAIN, _] => at_desk(|desk| {
            let program = std::env::var_os("WARREN_COMMAND").unwrap_or_else(|| "warren".into());
            let ticket =
                desk.take(Command::new(program).args(["work", "answer"]), &json!(words).to_string())?;
            Ok(ticket.map_or(Reply::Again, |ticket| Reply::Ticket(ticket.to_string())))
        }),
        [.., COLLECT, ticket] => at_desk(|desk| {
            let answer = desk.collect(ticket.parse().map_err(io::Error::other)?)?;
            let died = |_| Response::Unready("the process that was answering ended without an answer".into());
            Ok(answer.map_or(Reply::Again, |answer| {
                Reply::Done(serde_json::from_str(&answer).unwrap_or_else(died))
            }))
        }),
        [.., "workflow", job] => return listing::show(number(job).map(|id| JobId(id.into()))),
        _ => return listing::show(None),
    };
    format!("{ANSWER}{}\n", json!(reply))
}

fn at_desk(work: impl FnOnce(Desk) -> io::Result<Reply>) -> Reply {
    let desk = settings::load()
        .and_then(|settings| Desk::open(&settings.config.state_dir).map_err(|error| error.to_string()));
    match desk.map(work) {
        Ok(Ok(reply)) => reply,
        Ok(Err(error)) => Reply::Done(Response::Unready(format!("Warren cannot answer: {error}"))),
        Err(reason) => Reply::Outage(reason),
    }
}

/// The side of the process that the hook starts. From 23.02, Slurm puts the caller's uid and gid before
/// the caller's words.
pub fn answer() -> io::Result<()> {
    crate::sys::daemon::detach()?;
    let words: Vec<String> = serde_json::from_reader(io::stdin().lock())?;
    let request = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [.., SIGNED, credential] => verified(credential),
        [uid, _, PLAIN, query] => vouched_for(uid, query),
        _ => Err(WHO_IS_ASKING.into()),
    };
    let response = request.map_or_else(Response::Error, |(caller, query)| respond(caller, query));
    io::stdout().write_all(&serde_json::to_vec(&response)?)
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
    Ok((uid.ok_or(WHO_IS_ASKING)?, query(word)?))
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
            Query::Doctor => response.add_problems(checkup::problems(session.settings())),
            _ if query.changes_something() => session.pass()?,
            _ => {}
        }
        Ok(response)
    };
    answered().unwrap_or_else(|reason: String| Response::in_outage(&query, &reason))
}
