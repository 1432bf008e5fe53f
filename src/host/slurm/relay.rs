//! Queries through `scontrol show bbstat`, for a caller that can reach neither the socket nor `listen`.
//!
//! The hook must be brief, so the caller sends the same words again and again until the answer is ready.
//! Commands of every release speak this way.

use super::command::{CommandError, number, run_with};
use super::protocol::Reply;
use crate::model::JobId;
use crate::runtime::Response;

/// Followed by a MUNGE credential that holds the query.
pub(super) const SIGNED: &str = "warren-signed";
/// Followed by the query, for a cluster without MUNGE, where Slurm itself must say who the caller is.
pub(super) const PLAIN: &str = "warren-plain";
const ANSWER: &str = "warren-answer ";

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Words<'a> {
    Signed(&'a str),
    /// From 23.02, Slurm puts the caller's uid and gid before the caller's words.
    Plain {
        uid: Option<u32>,
        query: &'a str,
    },
    /// From a person, who is shown no more than `squeue` shows to anyone.
    Listing(Option<JobId>),
}

pub(super) fn parse<'a>(words: &[&'a str]) -> Words<'a> {
    match *words {
        [.., SIGNED, credential] => Words::Signed(credential),
        [uid, _, PLAIN, query] => Words::Plain { uid: number(uid), query },
        [.., PLAIN, query] => Words::Plain { uid: None, query },
        [.., "workflow", job] => Words::Listing(number(job).map(|id| JobId(id.into()))),
        _ => Words::Listing(None),
    }
}

/// What the hook gives Slurm to print.
pub(super) fn print(words: &[&str], reply: Reply) -> String {
    match (parse(words), reply) {
        (Words::Listing(_), Reply::Done(Response::Answer(text))) => text.as_str().unwrap_or_default().into(),
        (Words::Listing(_), Reply::Outage(cause)) => {
            format!("Jobs with #DW directives are waiting for {cause}\n")
        }
        (Words::Listing(_), _) => "Warren is busy; try again\n".into(),
        (_, reply) => format!("{ANSWER}{}\n", serde_json::json!(reply)),
    }
}

/// The caller's side. `None` if the burst buffer plugin is not Warren.
pub(super) fn send(words: &str) -> Result<Option<Reply>, CommandError> {
    // On standard input, where no other user can see the credential and take the answer first.
    let shown = run_with("scontrol", &[], &format!("show bbstat {words}\n"))?;
    Ok(shown.lines().find_map(|line| serde_json::from_str(line.split_once(ANSWER)?.1).ok()))
}
