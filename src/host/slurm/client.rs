//! A command's way to the service: its socket, else `listen`, else through slurmctld.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBuilder};

use super::command::CommandError;
use super::credential::{self, CredentialError, ReplyKey};
use super::marker::encode;
use super::protocol::{self, Reply, Request};
use super::slurm_conf::{SlurmConf, local_file};
use super::{relay, settings};
use crate::config::Config;
use crate::engine::Query;
use crate::model::Span;
use crate::runtime::{OutageCause, Response};

/// Less than a MUNGE credential lasts, and more than a back end takes to answer or to give up.
const TIMEOUT: Duration = Duration::from_secs(240);
/// How long a task waits out a restart or a bad configuration.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Slurm(#[from] CommandError),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error("Slurm's burst buffer plugin is not Warren")]
    NotWarren,
    #[error("Warren on Slurm's controller did not answer in {}", Span(*.0))]
    NoAnswer(Duration),
    #[error("what answers at rabbit.listen is not SlurmUser's Warren; tell an administrator")]
    Impostor,
    #[error("the service does not start; run `warren serve` to see why")]
    NoService,
}

/// Whether this machine is part of a Slurm cluster. One that finds its controller by DNS shows it only by `listen`.
pub fn is_present() -> bool {
    local_file().is_some()
        || ["SLURM_JOB_ID", "SLURM_CONF_SERVER"].into_iter().any(|name| std::env::var_os(name).is_some())
        || !settings::locate(&Config::path()).listen.is_empty()
}

pub fn ask(query: &Query) -> anyhow::Result<Response> {
    ask_within(query, TIMEOUT)
}

/// For a task, which has no one to try again for it.
pub fn ask_patiently(query: &Query) -> anyhow::Result<Response> {
    let deadline = Instant::now() + LONGEST_OUTAGE;
    let once = || match ask(query)? {
        Response::Unready(why) => Err(anyhow::anyhow!(why)),
        response => Ok(response),
    };
    once.retry(delays(LONGEST_OUTAGE).skip(1)).when(|_| Instant::now() < deadline).call()
}

pub(super) fn ask_within(query: &Query, timeout: Duration) -> anyhow::Result<Response> {
    let config = settings::locate(&Config::path());
    let (reply, key) = match protocol::connect(&config.state_dir) {
        Ok(service) => {
            service.set_read_timeout(Some(timeout))?;
            (protocol::exchange(service, &Request::Query(query.clone())).ok(), None)
        }
        Err(_) => ask_remotely(&config, query, timeout)?,
    };
    Ok(match reply {
        Some(Reply::Done(response)) => response,
        Some(Reply::Sealed(sealed)) => key.and_then(|key| key.open(&sealed)).ok_or(ClientError::Impostor)?,
        Some(Reply::Outage(cause)) => Response::in_outage(query, cause),
        Some(Reply::Again) => return Err(ClientError::NoAnswer(timeout).into()),
        // It may have acted before it went away, so the query is not sent by another way.
        None => Response::in_outage(query, OutageCause::ServiceDown),
    })
}

fn ask_remotely(
    config: &Config,
    query: &Query,
    timeout: Duration,
) -> Result<(Option<Reply>, Option<ReplyKey>), ClientError> {
    let conf = SlurmConf::for_a_command()?;
    if !conf.uses_munge() {
        return Ok((Some(through_slurmctld(&format!("{} {}", relay::PLAIN, encode(query)), timeout)?), None));
    }
    let (credential, key) = credential::sign(&conf, query)?;
    let reply = match connect(&config.listen, timeout) {
        Some(service) => match protocol::exchange(service, &Request::Signed(credential)).ok() {
            Some(Reply::Done(Response::Answer(_)) | Reply::Outage(_)) => return Err(ClientError::Impostor),
            reply => reply,
        },
        None => Some(through_slurmctld(&format!("{} {credential}", relay::SIGNED), timeout)?),
    };
    Ok((reply, Some(key)))
}

fn connect(listen: &[String], timeout: Duration) -> Option<TcpStream> {
    let mut addresses = listen.iter().flat_map(|address| address.to_socket_addrs()).flatten();
    let service = addresses.find_map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).ok())?;
    service.set_read_timeout(Some(timeout)).ok().map(|()| service)
}

/// Zero first, and then ever longer.
fn delays(total: Duration) -> impl Iterator<Item = Duration> {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(25)).without_max_times();
    let later = backoff.with_max_delay(Duration::from_secs(1)).with_total_delay(Some(total)).build();
    std::iter::once(Duration::ZERO).chain(later)
}

fn through_slurmctld(words: &str, timeout: Duration) -> Result<Reply, ClientError> {
    for delay in delays(timeout) {
        std::thread::sleep(delay);
        match relay::send(words)?.ok_or(ClientError::NotWarren)? {
            Reply::Again => {}
            reply => return Ok(reply),
        }
    }
    Err(ClientError::NoAnswer(timeout))
}

/// Has the service read the whole queue. Starts one if there is none, for a site that has only the timer.
pub fn reconcile(path: &Path) -> anyhow::Result<()> {
    let (state_dir, mut started) = (settings::locate(path).state_dir, false);
    for delay in delays(Duration::from_secs(15)) {
        std::thread::sleep(delay);
        let request = Request::Reconcile(env!("CARGO_PKG_VERSION").into());
        match protocol::connect(&state_dir).map(|service| protocol::exchange(service, &request)) {
            Ok(Ok(Reply::Done(Response::Answer(_)))) => return Ok(()),
            Ok(Ok(Reply::Done(Response::Error(message) | Response::Unready(message)))) => {
                anyhow::bail!(message)
            }
            Err(_) if !started => started = start_service(path).map(|()| true)?,
            _ => {}
        }
    }
    settings::load(path)?;
    Err(ClientError::NoService.into())
}

fn start_service(config: &Path) -> io::Result<()> {
    let mut service = Command::new(std::env::current_exe()?);
    service.args(["work", "serve"]).arg(std::path::absolute(config)?);
    service.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().map(drop)
}
