//! What is watched, and what happens when watching fails: say so, read the kubeconfig again, start over.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all, try_join_all};
use http::StatusCode;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::api::{Api, ApiError, ConnectError};
use super::breakdown::Breakdown;
use super::cache::Stored;
use super::machine::{Storage, SystemConfiguration, SystemStatus};
use super::movement::DataMovement;
use super::objects::{DEFAULT, SITE, WORKFLOW_NAMESPACE, site};
use super::servers::Servers;
use super::shared::Shared;
use super::volume::Instance;
use super::watch::Necessity::{Optional, Required};
use super::watch::{Necessity, Watcher, backoff};
use super::workflow::DwsWorkflow;
use crate::backend::NotReady;

const FIRST_LIST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

pub async fn run(shared: Arc<Shared>) {
    tokio::join!(reconnect(&shared), limit_first_lists(&shared), wake_when_due(&shared));
}

async fn reconnect(shared: &Arc<Shared>) {
    let mut delays = backoff(LONGEST_DELAY);
    loop {
        // A task of its own, so that even a panic only ends one connection.
        let ended = tokio::spawn(watch_all(shared.clone())).await;
        if shared.link.borrow().is_ok() {
            delays = backoff(LONGEST_DELAY);
        }
        shared.set_unavailable(match ended {
            Ok(error) => error.to_string(),
            Err(panic) => format!("Warren's watch on DWS to restart: {panic}"),
        });
        sleep(delays.next().unwrap_or_default()).await;
    }
}

/// The lists of a long queue take as long as they need, since calling DWS unavailable holds every job in it.
async fn limit_first_lists(shared: &Shared) {
    while timeout(FIRST_LIST_SILENCE, shared.progress.notified()).await.is_ok() {}
    if matches!(*shared.link.borrow(), Err(NotReady::Starting)) {
        shared.set_unavailable("the Kubernetes API, which is slow to answer".into());
    }
}

async fn wake_when_due(shared: &Shared) {
    let mut alarm = shared.alarm.subscribe();
    loop {
        let due = *alarm.borrow_and_update();
        if let Some(due) = due {
            sleep_until(Instant::from_std(due)).await;
            (shared.opening.wake)();
        }
        // The sender lives as long as `shared`.
        let _ = alarm.changed().await;
    }
}

/// Connects, and keeps the cache current for as long as it can.
async fn watch_all(shared: Arc<Shared>) -> ConnectError {
    let api = match Api::connect(&shared.opening.config).await {
        Ok(api) => Arc::new(api),
        Err(error) => return error,
    };
    let cause = match try_join_all(first_lists(&shared, &api)).await {
        Ok(watches) => {
            shared.set_connected(api.clone());
            tokio::select! {
                (error, ..) = select_all(watches) => error,
                () = api.logged_out.notified() => {
                    ApiError::Status { code: StatusCode::UNAUTHORIZED, message: "Unauthorized".into() }
                }
            }
        }
        Err(error) => error,
    };
    api.failure(cause)
}

/// A first list, which yields the watch that follows it.
type Listing<'a> = BoxFuture<'a, Result<BoxFuture<'a, ApiError>, ApiError>>;

fn first_lists<'a>(shared: &'a Shared, api: &'a Api) -> [Listing<'a>; 8] {
    let namespace = shared.opening.config.namespace.as_str();
    let at = |url| Watcher { shared, api, url };
    let here = |plural| api.dws(Some(namespace), plural);
    let system = |plural| api.dws(Some(DEFAULT), plural);
    let (ours, children) =
        (format!("{SITE}={}", site(&shared.opening)), format!("{WORKFLOW_NAMESPACE}={namespace}"));
    [
        list::<DwsWorkflow>(at(here("workflows").labelled(&ours)), Required),
        list::<Breakdown>(at(here("directivebreakdowns").labelled(&children)), Required),
        list::<DataMovement>(at(api.data_movements(None).labelled(&children)), Optional),
        list::<SystemConfiguration>(at(system("systemconfigurations").only(DEFAULT)), Required),
        list::<SystemStatus>(at(system("systemstatuses").only(DEFAULT)), Optional),
        list::<Storage>(at(system("storages")), Required),
        list::<Instance>(at(here("persistentstorageinstances")), Required),
        list::<Servers>(at(api.dws(None, "servers")), Required),
    ]
}

fn list<T: Stored>(watcher: Watcher<'_>, necessity: Necessity) -> Listing<'_> {
    Box::pin(async move {
        let position = watcher.begin::<T>(necessity).await?;
        Ok(async move { watcher.follow::<T>(position).await }.boxed())
    })
}
