//! Starts the engine, replaces it when the configuration changes, and stands in for it while it cannot run.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::guard::guard;
use super::outage::{Outage, OutageCause};
use super::response::Response;
use crate::backend::{NotReady, Observation};
use crate::config::Config;
use crate::directive::Rules;
use crate::engine::{Answer, Engine, FollowUp, Input, Output, Question, Settings, Store, StoreError, Task};
use crate::model::{Cluster, JobId, Moment};

/// How often something that is missing is looked for again.
const RETRY: Duration = Duration::from_secs(1);
/// An engine that fails again within this time has not ended the outage.
const RECOVERY: Duration = Duration::from_secs(60);

/// The store and the back end: real ones, or the simulation's.
pub trait Platform {
    /// Also opens the back end afresh. Replies to what was asked of the last one must no longer arrive.
    fn open(&mut self, settings: &Settings) -> Result<Store, StoreError>;
    fn observe(&mut self) -> Result<Observation, NotReady>;
}

/// What a scheduler's adapter is told.
pub enum Notice {
    /// There is no engine. Until [`Notice::Started`], the outage decides for every job.
    Outage(Outage),
    /// There is a new engine, to which every job must be reported again. These are the jobs in its records.
    Started(Vec<JobId>),
    Rules(Option<Arc<Rules>>),
    Cluster(Arc<Cluster>),
    /// With the number of batches of inputs that the engine has taken into account.
    Turn(Box<Output>, u64),
    Answer(u64, Response),
}

pub enum Effect {
    Notify(Notice),
    /// Its result comes back as [`Input::Finished`].
    Apply(Task),
    /// An answer that the back end must complete.
    FollowUp(u64, Response, FollowUp),
}

/// Why the latest configuration is not the one in force.
#[derive(Clone, Debug, thiserror::Error)]
enum Deferral {
    #[error("the new configuration is not in force: it is waiting for the site's ruleset: {0}")]
    Ruleset(Arc<crate::config::ConfigError>),
    #[error(
        "the new configuration is not in force: backend, state_dir and namespace change once no job has storage"
    )]
    StorageInUse,
}

pub struct Runtime<P> {
    pub platform: P,
    /// The latest configuration, which may not be in force yet.
    wanted: Option<Result<Settings, OutageCause>>,
    deferral: Option<Deferral>,
    engine: Option<Engine>,
    /// The last outage, and when it was last seen to hold.
    outage: Option<(Outage, Moment)>,
    retry_at: Moment,
    cluster: Option<Arc<Cluster>>,
    inputs: Vec<Input>,
    batches: u64,
    effects: Vec<Effect>,
}

impl<P: Platform> Runtime<P> {
    pub fn new(platform: P) -> Self {
        Self {
            platform,
            wanted: None,
            deferral: None,
            engine: None,
            outage: None,
            retry_at: Moment(0),
            cluster: None,
            inputs: Vec::new(),
            batches: 0,
            effects: Vec::new(),
        }
    }

    pub fn configure(&mut self, settings: Result<Settings, OutageCause>) {
        (self.wanted, self.retry_at) = (Some(settings), Moment(0));
    }

    /// Takes a batch of the adapter's reports.
    pub fn report(&mut self, inputs: Vec<Input>) {
        self.batches += 1;
        inputs.into_iter().for_each(|input| self.push(input));
    }

    pub fn push(&mut self, input: Input) {
        if let Input::Cluster(cluster) = &input {
            self.cluster = Some(cluster.clone());
            self.effects.push(Effect::Notify(Notice::Cluster(cluster.clone())));
        }
        self.inputs.push(input);
    }

    /// Gives what must be done now, in order, and when to turn again if nothing else happens.
    pub fn turn(&mut self, now: Moment) -> (Vec<Effect>, Option<Moment>) {
        let questions: Vec<_> = self.inputs.iter().filter_map(Input::question).cloned().collect();
        let turned = guard(|| self.try_turn(now)).unwrap_or_else(|bug| Err(OutageCause::Bug(bug)));
        let wake_at = turned.unwrap_or_else(|cause| {
            self.fail(cause, questions, now);
            Some(self.retry_at)
        });
        (mem::take(&mut self.effects), wake_at)
    }

    fn try_turn(&mut self, now: Moment) -> Result<Option<Moment>, OutageCause> {
        if now >= self.retry_at {
            self.retry_at = now + RETRY;
            self.apply_configuration()?;
        }
        let Some(engine) = &mut self.engine else {
            return self.outage.as_ref().map_or(Ok(None), |(outage, _)| Err(outage.cause.clone()));
        };
        let retry_at = self.wanted.is_some().then_some(self.retry_at);
        let Some(mut output) = engine.turn(self.platform.observe(), &mut self.inputs, now)? else {
            return Ok(retry_at);
        };
        self.effects.extend(output.tasks.drain(..).map(Effect::Apply));
        let (answers, wake_at) = (mem::take(&mut output.answers), output.wake_at);
        self.effects.push(Effect::Notify(Notice::Turn(output.into(), self.batches)));
        for (ticket, answer) in answers {
            let (mut response, follow_up) = match answer {
                Ok(Answer { value, follow_up }) => (Response::Answer(value), follow_up),
                Err(error) => (Response::error(error), None),
            };
            response.add_problems(&self.deferral);
            self.effects.push(match follow_up {
                Some(follow_up) => Effect::FollowUp(ticket, response, follow_up),
                None => Effect::Notify(Notice::Answer(ticket, response)),
            });
        }
        Ok(wake_at.into_iter().chain(retry_at).min())
    }

    /// Puts the wanted configuration in force, whole or not at all. It stays wanted until it is complete.
    fn apply_configuration(&mut self) -> Result<(), OutageCause> {
        let Some(wanted) = self.wanted.clone() else { return Ok(()) };
        let settings = wanted?.with_rules_read_again();
        let deferral = self.engine.as_ref().and_then(|engine| deferral(engine, &settings));
        if let (None, Some(deferral)) = (&self.deferral, &deferral) {
            tracing::error!("{deferral}");
        }
        self.deferral = deferral;
        if self.deferral.is_some() {
            return Ok(());
        }
        let rules = settings.rules.clone().ok();
        self.effects.push(Effect::Notify(Notice::Rules(rules.clone())));
        match &mut self.engine {
            Some(engine) if engine.settings().config == settings.config => engine.reconfigure(settings),
            _ => self.start(settings)?,
        }
        self.wanted.take_if(|_| rules.is_some());
        Ok(())
    }

    fn start(&mut self, settings: Settings) -> Result<(), StoreError> {
        // The old engine must let go of the store first.
        self.engine = None;
        let store = self.platform.open(&settings)?;
        settings.config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let engine = self.engine.insert(Engine::open(settings, store)?);
        self.inputs.retain(|input| input.question().is_some());
        self.inputs.extend(self.cluster.clone().map(Input::Cluster));
        let recorded = engine.jobs().map(|job| job.spec().id).filter(|id| !id.is_internal());
        self.effects.push(Effect::Notify(Notice::Started(recorded.collect())));
        Ok(())
    }

    fn fail(&mut self, cause: OutageCause, questions: Vec<Question>, now: Moment) {
        let engine = self.engine.take();
        let was_running = engine.is_some();
        self.wanted = self.wanted.take().or_else(|| Some(Ok(engine.as_ref()?.settings().clone())));
        let _ = guard(|| drop(engine));
        self.inputs.clear();
        self.retry_at = self.retry_at.max(now + Duration::from_millis(1));
        let answer =
            |Question { ticket, query, .. }| Notice::Answer(ticket, Response::in_outage(&query, &cause));
        self.effects.extend(questions.into_iter().map(answer).map(Effect::Notify));

        let last = self.outage.take().filter(|(_, seen)| now.since(*seen) < RECOVERY).map(|(last, _)| last);
        let is_new = last.as_ref().is_none_or(|last| last.cause.to_string() != cause.to_string());
        if is_new {
            tracing::warn!("jobs with directives are waiting for {cause}");
        }
        let outage = Outage { cause, since: last.map_or(now, |last| last.since) };
        if is_new || was_running {
            self.effects.push(Effect::Notify(Notice::Outage(outage.clone())));
        }
        self.outage = Some((outage, now));
    }
}

fn deferral(engine: &Engine, new: &Settings) -> Option<Deferral> {
    let old = engine.settings();
    let place = |config: &Config| (config.backend, config.state_dir.clone(), config.namespace.clone());
    match (&old.rules, &new.rules) {
        (Ok(_), Err(error)) => Some(Deferral::Ruleset(error.clone())),
        _ if place(&old.config) != place(&new.config) && engine.has_workflows() => {
            Some(Deferral::StorageInUse)
        }
        _ => None,
    }
}
