//! `warren volume`: looking after a volume without writing a job.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use nix::unistd::{Group, User};

use super::admin::perform;
use super::output::Format;
use super::visit;
use crate::engine::Query;
use crate::model::{Bytes, Party, Share, parse_duration_with_unit};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List a directory in a volume
    Ls(visit::Look),
    /// Show how much space each entry of a directory takes
    Du(visit::Look),
    /// Copy a file or directory into a volume, or out of one
    Cp(visit::Copy),
    /// Put a volume's expiry off
    Extend {
        name: String,
        /// From now, such as 30d
        #[arg(value_parser = duration)]
        duration: Duration,
    },
    /// Open an expired volume again, during its grace period
    Restore { name: String },
    /// Make a volume larger
    Grow {
        name: String,
        /// Its new capacity, as in a directive, such as 2TiB
        #[arg(value_parser = size)]
        size: Bytes,
    },
    /// Let others use a volume
    #[command(mut_group("Who", |group| group.required(true)))]
    Share {
        name: String,
        #[command(flatten)]
        who: Who,
        /// They may use it only with access=ro
        #[arg(long)]
        read_only: bool,
    },
    /// Stop sharing a volume with a user or a group, or with anyone
    Unshare {
        name: String,
        #[command(flatten)]
        who: Who,
    },
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct Who {
    /// A name or a uid
    #[arg(long)]
    user: Option<String>,
    /// A name or a gid
    #[arg(long)]
    group: Option<String>,
}

impl Who {
    fn party(&self) -> anyhow::Result<Option<Party>> {
        Ok(Some(match (&self.user, &self.group) {
            (Some(name), _) => {
                let uid = User::from_name(name)?.map(|user| user.uid.into()).or(name.parse().ok());
                Party::User(uid.with_context(|| format!("there is no user {name}"))?)
            }
            (_, Some(name)) => {
                let gid = Group::from_name(name)?.map(|group| group.gid.into()).or(name.parse().ok());
                Party::Group(gid.with_context(|| format!("there is no group {name}"))?)
            }
            (None, None) => return Ok(None),
        }))
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    parse_duration_with_unit(text).ok_or("write a length of time with its unit, such as 30d or 12h")
}

fn size(text: &str) -> Result<Bytes, &'static str> {
    let parsed = parse_size::parse_size(text).ok().filter(|_| text.ends_with(['B', 'b']));
    parsed.map(Bytes).ok_or("write a size with its unit, such as 500GiB")
}

pub fn run(Args { verb, json }: Args) -> anyhow::Result<ExitCode> {
    let format = Format { json };
    let query = match verb {
        Verb::Ls(look) => return look.list(format),
        Verb::Du(look) => return look.measure(format),
        Verb::Cp(copy) => return copy.run(format),
        Verb::Extend { name, duration } => Query::Extend { volume: name.into(), length: duration },
        Verb::Restore { name } => Query::Restore { volume: name.into() },
        Verb::Grow { name, size } => Query::Grow { volume: name.into(), size },
        Verb::Share { name, who, read_only } => {
            let with = who.party()?.context("give --user or --group")?;
            Query::Share { volume: name.into(), share: Share { with, read_only } }
        }
        Verb::Unshare { name, who } => Query::Unshare { volume: name.into(), party: who.party()? },
    };
    perform(&query, format)
}
