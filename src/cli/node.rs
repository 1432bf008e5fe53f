//! `warren node`: what a compute node's hooks and timer run.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, iter};

use clap::error::ErrorKind;
use comfy_table::{Table, presets};
use serde_json::json;

use super::output_line;
use crate::config::Timeout;
use crate::model::{Scheduler, parse_duration};
use crate::node::{Answer, Controller, Devices, Healer, Problem, flux, setup, slurm};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    step: Step,
    /// Leave alone the controllers with these serial numbers or subsystem NQNs
    #[arg(long, global = true, value_name = "LIST", value_delimiter = ',', env = "WARREN_NODE_IGNORE")]
    ignore: Vec<String>,
    /// The directory that holds sys and dev
    #[arg(long, global = true, hide = true, default_value = "/", env = "WARREN_NODE_ROOT")]
    root: PathBuf,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Compare what the NVMe controllers report with what the kernel shows, and change nothing
    Check {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Rescan the controllers that differ from the kernel until they agree
    Heal {
        #[command(flatten)]
        limit: Limit,
        /// If they never do, drain this node in Slurm and tell its jobs why
        #[arg(long)]
        drain: bool,
    },
    /// Heal while a job waits for its mounts, and then confirm them
    Prolog(Hook),
    /// Have a failed copy told in the job's output, and heal while a Flux job's storage is detached
    Epilog(Hook),
    /// Print the mistakes in this Flux node's set-up, for `warren doctor` on the leader
    #[command(hide = true)]
    Setup,
    #[command(hide = true)]
    PauseMountDaemon(Hook),
}

#[derive(clap::Args)]
struct Limit {
    /// How long the controllers and the kernel may differ
    #[arg(long, value_name = "DURATION", default_value = "60s", env = "WARREN_NODE_TIMEOUT")]
    #[arg(value_parser = |text: &str| parse_duration(text).map(Timeout))]
    timeout: Timeout,
}

#[derive(clap::Args)]
struct Hook {
    #[command(flatten)]
    limit: Limit,
    /// Under Flux, the systemd unit to stop while a job runs and to start again afterwards
    #[arg(long, value_name = "UNIT")]
    mount_daemon: Option<String>,
}

impl Hook {
    fn for_flux<'a>(&'a self, job: &'a str, devices: &'a Devices) -> flux::Hooks<'a> {
        let mount_daemon = self.mount_daemon.as_deref().filter(|unit| !unit.is_empty());
        flux::Hooks {
            job,
            mount_daemon,
            healer: Healer::new(devices, self.limit.timeout.0),
            after_the_job: |job, node| output_line::start(Scheduler::Flux, job, node),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let devices = Devices { root: args.root, ignored: args.ignore };
    match (args.step, env::var("FLUX_JOB_ID"), slurm_hook_job()) {
        (Step::Check { json }, ..) => return check(&devices.list()?, json),
        (Step::Setup, ..) => {
            setup::flux::node().iter().try_for_each(|mistake| writeln!(io::stdout(), "{mistake}"))?
        }
        (Step::Heal { limit, drain }, ..) => heal(Healer::new(&devices, limit.timeout.0), drain)?,
        (Step::Prolog(_), _, Some(job)) => slurm::Node::this()?.prolog(&job)?,
        (Step::Epilog(_), _, Some(job)) => {
            let node = slurm::Node::this().ok().filter(slurm::Node::may_be_first);
            node.inspect(|node| output_line::start(Scheduler::Slurm, &job, &node.name));
        }
        (Step::Prolog(hook), Ok(job), _) => hook.for_flux(&job, &devices).prolog()?,
        (Step::Epilog(hook), Ok(job), _) => hook.for_flux(&job, &devices).epilog()?,
        (Step::PauseMountDaemon(hook), Ok(job), _) => hook.for_flux(&job, &devices).pause_mount_daemon()?,
        (Step::Prolog(_) | Step::Epilog(_) | Step::PauseMountDaemon(_), ..) => {
            let help = "there is no job: this is for a scheduler's prolog and epilog to run; \
                        by hand, use `warren node check` or `warren node heal`\n";
            clap::Error::raw(ErrorKind::MissingRequiredArgument, help).exit()
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// `SLURM_JOB_ID` alone would mislead, since a Flux instance inside a Slurm job inherits it.
fn slurm_hook_job() -> Option<String> {
    env::var("SLURM_JOB_ID").ok().filter(|_| {
        env::var("SLURM_SCRIPT_CONTEXT")
            .is_ok_and(|it| ["prolog_slurmd", "epilog_slurmd"].contains(&it.as_str()))
    })
}

fn heal(mut healer: Healer<'_>, drain: bool) -> anyhow::Result<()> {
    let Err(fault) = healer.heal() else { return Ok(()) };
    match drain.then(slurm::Node::this) {
        Some(Ok(node)) => node.fence(&fault),
        Some(Err(error)) => anyhow::bail!("{fault:#}; the node is not drained: {error:#}"),
        None => {}
    }
    Err(fault)
}

fn check(controllers: &[Controller], json: bool) -> anyhow::Result<ExitCode> {
    let problems: Vec<_> = controllers.iter().flat_map(Controller::problems).collect();
    let report = if json { as_json(controllers, &problems) } else { as_text(controllers, &problems) };
    match writeln!(io::stdout(), "{report}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if problems.is_empty() => Ok(ExitCode::SUCCESS),
        _ => Ok(ExitCode::FAILURE),
    }
}

/// Why a controller's namespaces were not compared.
fn why_not_compared(controller: &Controller) -> Option<&str> {
    match &controller.answer {
        Answer::Namespaces(_) => None,
        Answer::NotAsked(why) | Answer::Failed(why) => Some(why),
    }
}

fn as_json(controllers: &[Controller], problems: &[Problem]) -> String {
    let controllers = controllers.iter().map(|controller| {
        let namespaces = controller.compare().into_iter().map(|pair| {
            json!({
                "nsid": pair.nsid,
                "reported_bytes": pair.reported.map(|namespace| namespace.size),
                "device": pair.disk.map(|disk| &disk.name),
                "shown_bytes": pair.disk.map(|disk| disk.shows.size),
                "fault": pair.fault,
            })
        });
        json!({
            "name": controller.name,
            "serial": controller.serial,
            "subsystem": controller.subsystem,
            "not_compared": why_not_compared(controller),
            "namespaces": Vec::from_iter(namespaces),
        })
    });
    let problems = Vec::from_iter(problems.iter().map(|problem| &problem.text));
    format!("{:#}", json!({"controllers": Vec::from_iter(controllers), "problems": problems}))
}

fn as_text(controllers: &[Controller], problems: &[Problem]) -> String {
    if controllers.is_empty() {
        return "this node has no NVMe controllers".into();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["CONTROLLER", "SERIAL", "NSID", "REPORTED", "DEVICE", "SHOWN", "VERDICT"]);
    for controller in controllers {
        let (name, serial) = (controller.name.as_str(), controller.serial.as_str());
        let pairs = controller.compare();
        if pairs.is_empty() {
            table.add_row([name, serial, "-", "-", "-", "-", why_not_compared(controller).unwrap_or("ok")]);
        }
        for pair in pairs {
            let reported = pair.reported.map_or("-".into(), |namespace| namespace.size.to_string());
            let device = pair.disk.map_or("-", |disk| &disk.name);
            let shown = pair.disk.map_or("-".into(), |disk| disk.shows.size.to_string());
            let verdict = pair.fault.map_or("ok".into(), |fault| fault.to_string());
            table.add_row([name, serial, &pair.nsid.to_string(), &reported, device, &shown, &verdict]);
        }
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let problems = problems.iter().map(|problem| problem.text.clone());
    Vec::from_iter(iter::once(table.trim_fmt()).chain(problems)).join("\n")
}
