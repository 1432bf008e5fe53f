//! What is watched, and what happens when watching fails: go blind, read the kubeconfig again, start over.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all, try_join_all};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Shared;
use super::api::{Api, ApiError, Url};
use super::breakdown::Breakdown;
use super::feed::Necessity::{Optional, Required};
use super::feed::{Feed, Necessity, pauses};
use super::machine::{Absences, Storage, Wiring};
use super::movement::DataMovement;
use super::objects::{ATTACHED, DEFAULT, SITE, WORKFLOW_NAMESPACE, children_of, site};
use super::servers::Servers;
use super::store::Cached;
use super::volume::{Instance, Peer};
use super::workflow::DwsWorkflow;
use crate::backend::{NotReady, Scope};

const FIRST_LOOK_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub async fn keep_watch(shared: Arc<Shared>) {
    tokio::join!(reconnect(&shared), end_first_look(&shared), ring_alarms(&shared));
}

async fn reconnect(shared: &Arc<Shared>) {
    let mut backoff = pauses(LONGEST_PAUSE);
    loop {
        // A task of its own, so that even a panic only ends one session.
        let ended = tokio::spawn(session(shared.clone())).await;
        if shared.link.borrow().is_ok() {
            backoff = pauses(LONGEST_PAUSE);
        }
        shared
            .go_not_ready(ended.unwrap_or_else(|error| format!("Warren's watch on DWS to restart: {error}")));
        sleep(backoff.next().unwrap_or_default()).await;
    }
}

/// The lists of a long queue take as long as they need: going blind would park every job in it.
async fn end_first_look(shared: &Shared) {
    while timeout(FIRST_LOOK_SILENCE, shared.progress.notified()).await.is_ok() {}
    if matches!(*shared.link.borrow(), Err(NotReady::Starting)) {
        shared.go_not_ready("the Kubernetes API, which is slow to answer".into());
    }
}

async fn ring_alarms(shared: &Shared) {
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

/// Ends with what is now being waited for.
async fn session(shared: Arc<Shared>) -> String {
    let api = match Api::connect(&shared.opening.config).await {
        Ok(api) => Arc::new(api),
        Err(reason) => return reason,
    };
    let error = match try_join_all(Feeds { shared: &shared, api: &api }.in_scope()).await {
        Ok(watches) => {
            shared.see(api.clone());
            tokio::select! {
                (error, ..) = select_all(watches) => error.to_string(),
                () = api.logged_out.notified() => "Unauthorized".to_owned(),
            }
        }
        Err(error) => error.to_string(),
    };
    format!("{}: {error}", api.description)
}

/// A first list, which yields the watch that follows it.
type Listing<'a> = BoxFuture<'a, Result<BoxFuture<'a, ApiError>, ApiError>>;

#[derive(Clone, Copy)]
struct Feeds<'a> {
    shared: &'a Shared,
    api: &'a Api,
}

impl<'a> Feeds<'a> {
    fn in_scope(self) -> Vec<Listing<'a>> {
        let (api, opening) = (self.api, &self.shared.opening);
        let namespace = opening.config.namespace.as_str();
        let here = |plural| api.dws(Some(namespace), plural);
        let system = |plural| api.dws(Some(DEFAULT), plural);
        let ours = format!("{SITE}={}", site(opening));
        let workflows = here("workflows").labelled(&ours);
        let (workflows, children) = match &opening.scope {
            Scope::Everything => (workflows, format!("{WORKFLOW_NAMESPACE}={namespace}")),
            Scope::Workflow(name) | Scope::WorkflowAndMachine(name) => {
                (workflows.only(name), children_of(namespace, name))
            }
        };
        let mut feeds = vec![
            self.of::<DwsWorkflow>(workflows, Required),
            self.of::<Breakdown>(here("directivebreakdowns").labelled(&children), Required),
            self.of::<DataMovement>(api.data_movements(None).labelled(&children), Optional),
        ];
        if !matches!(opening.scope, Scope::Workflow(_)) {
            feeds.extend([
                self.of::<Wiring>(system("systemconfigurations").only(DEFAULT), Required),
                self.of::<Absences>(system("systemstatuses").only(DEFAULT), Optional),
                self.of::<Storage>(system("storages"), Required),
                self.of::<Instance>(here("persistentstorageinstances"), Required),
                self.of::<Servers>(api.dws(None, "servers"), Required),
            ]);
        }
        if matches!(opening.scope, Scope::WorkflowAndMachine(_)) {
            feeds.push(self.of::<Peer>(here("workflows").labelled(&format!("{ours},{ATTACHED}")), Required));
        }
        feeds
    }

    fn of<T: Cached>(self, url: Url, necessity: Necessity) -> Listing<'a> {
        let feed = Feed { shared: self.shared, api: self.api, url };
        Box::pin(async move {
            let position = feed.begin::<T>(necessity).await?;
            Ok(async move { feed.follow::<T>(position).await }.boxed())
        })
    }
}
