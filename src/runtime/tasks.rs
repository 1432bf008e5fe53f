//! Requests to the back end. They may block, so each runs on a thread of its own and never in a turn.

use std::process::{Command, Stdio};

use super::response::Response;
use crate::backend::{Backend, Fault, Order};
use crate::engine::{Announcement, FollowUp};
use crate::lifecycle::{Action, Proposal, Reply};
use crate::model::Owner;
use crate::sys::accounts::account;

pub(super) fn apply(mut order: Order, backend: &dyn Backend) -> Result<Reply, Fault> {
    if let Order::Workflow(_, Action::Create(Proposal { owner, symbols, .. })) = &mut order
        && (owner.gid == Owner::PRIMARY_GROUP || symbols.is_some())
    {
        let (name, primary_group) = account(owner.uid)?;
        *owner = owner.or_in(primary_group);
        symbols.iter_mut().for_each(|symbols| symbols.user.clone_from(&name));
    }
    backend.apply(&order)
}

/// Asks the back end once, for any number of answers that wait for the same thing.
pub(super) fn follow_up(follow_up: FollowUp, backend: &dyn Backend) -> Result<Addition, Fault> {
    Ok(match follow_up {
        FollowUp::Apply(order) => backend.apply(&order).map(|_| Addition::Nothing)?,
        FollowUp::Token(workflow) => match backend.apply(&Order::Workflow(workflow, Action::Token))? {
            Reply::Token(Some(token)) => Addition::Token(token),
            _ => Addition::Nothing,
        },
        FollowUp::Problems => Addition::Problems(backend.problems()),
    })
}

pub(super) enum Addition {
    Nothing,
    Token(String),
    Problems(Vec<String>),
}

impl Addition {
    pub fn complete(&self, mut response: Response) -> Response {
        match (self, &mut response) {
            (Self::Token(token), Response::Answer(answer)) => {
                answer["variables"]["DW_WORKFLOW_TOKEN"] = token.as_str().into()
            }
            (Self::Problems(problems), response) => response.add_problems(problems),
            _ => {}
        }
        response
    }
}

/// Runs the site's `policy.expiry_command`.
pub(super) fn announce(command: &[String], Announcement { event, volume, owner, expires }: Announcement) {
    tracing::info!("volume {volume} of uid {owner}, which expires at {expires}: {event}");
    let [program, arguments @ ..] = command else { return };
    let user = account(owner).map_or(owner.to_string(), |(name, _)| name);
    let variables = [
        ("EVENT", event.to_string()),
        ("VOLUME", volume.to_string()),
        ("OWNER", user),
        ("EXPIRES", expires.to_string()),
    ];
    let variables = variables.map(|(name, value)| (format!("WARREN_{name}"), value));
    match Command::new(program)
        .args(arguments)
        .envs(variables)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()
    {
        Ok(status) if !status.success() => tracing::warn!("policy.expiry_command ended with {status}"),
        // Flux's broker may collect a child before we can.
        Err(error) if error.raw_os_error() != Some(libc::ECHILD) => {
            tracing::warn!("cannot run policy.expiry_command: {error}")
        }
        _ => {}
    }
}
