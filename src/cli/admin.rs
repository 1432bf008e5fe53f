//! The commands that change something: `disable`, `enable`, `give-up`, `release`, `destroy` and `copy-out`.
//! They differ only in the query that they send.

use std::process::ExitCode;

use super::client;
use super::output::{Format, absolute, field};
use crate::engine::Query;
use crate::engine::report::Change;

#[derive(clap::Args)]
pub struct Options {
    /// Show what it would affect, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Disable {
    rabbit: String,
    /// Shown to the users whose jobs wait for it
    #[arg(long)]
    reason: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Enable {
    rabbit: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct GiveUp {
    node: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Release {
    #[arg(value_name = "JOBID")]
    job: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Destroy {
    #[arg(value_name = "NAME")]
    volume: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
pub enum CopyOut {
    /// Try a failed copy-out again
    Retry {
        #[arg(value_name = "JOBID")]
        job: String,
        /// Copy into this directory instead
        #[arg(long, value_name = "PATH")]
        to: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Give up a failed or running copy-out, and delete the job's own volumes
    Abandon {
        #[arg(value_name = "JOBID")]
        job: String,
        #[command(flatten)]
        options: Options,
    },
}

impl Disable {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self { rabbit, reason, options: Options { dry_run, format } } = self;
        perform(&Query::Disable { rabbit: rabbit.into(), reason, dry_run }, format)
    }
}

impl Enable {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        perform(
            &Query::Enable { rabbit: self.rabbit.into(), dry_run: self.options.dry_run },
            self.options.format,
        )
    }
}

impl GiveUp {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        perform(&Query::GiveUp { node: self.node.into(), dry_run: self.options.dry_run }, self.options.format)
    }
}

impl Release {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        perform(&Query::Release { job: self.job, dry_run: self.options.dry_run }, self.options.format)
    }
}

impl Destroy {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        perform(
            &Query::Destroy { volume: self.volume.into(), dry_run: self.options.dry_run },
            self.options.format,
        )
    }
}

impl CopyOut {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Retry { job, to: None, format } => perform(&Query::RetryCopyOut { job }, format),
            Self::Retry { job, to: Some(to), format } => {
                perform(&Query::RetryCopyOutTo { job, to: absolute(&to)? }, format)
            }
            Self::Abandon { job, options } => {
                perform(&Query::AbandonCopyOut { job, dry_run: options.dry_run }, options.format)
            }
        }
    }
}

pub fn perform(query: &Query, format: Format) -> anyhow::Result<ExitCode> {
    format.print(&client::ask(query)?, |change: &Change| {
        let job = change.job.as_ref().filter(|_| !change.dry_run);
        let heading = match (change.dry_run, job) {
            (true, _) => "dry run",
            (false, Some(_)) => "begun",
            (false, None) => "done",
        };
        let follow = field("follow", job.map(|job| format!("warren why --watch {job}")));
        format!("{heading}: {}\n{}{follow}", change.action, field("affects", &change.affects))
    })
}
