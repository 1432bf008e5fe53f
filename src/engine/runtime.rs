//! An engine with the real back end, the real clock, and threads for whatever may block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::{Answer, Engine, FollowUp, Input, Output, Settings, Store, StoreError};
use crate::backend::dws::Dws;
use crate::backend::local::Local;
use crate::backend::{Backend, Fault, Opening, Order};
use crate::config::BackendKind;
use crate::lifecycle::{Action, Reply};
use crate::model::Moment;

pub fn now() -> Moment {
    Moment(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64))
}

/// How a runtime reaches its host, from any thread.
pub trait Notify: Send + Sync + 'static {
    /// Asks for another turn, with this input if there is one.
    fn wake(&self, input: Option<Input>);
    fn answer(&self, ticket: u64, answer: Result<Value, String>);
}

pub struct Runtime {
    pub engine: Engine,
    backend: Arc<dyn Backend>,
    host: Arc<dyn Notify>,
}

impl Runtime {
    pub fn open(settings: Settings, host: Arc<dyn Notify>) -> Result<Self, StoreError> {
        let store = Store::open(&settings.config.state_dir)?;
        let waker = host.clone();
        let opening = Opening {
            config: settings.config.clone(),
            scheduler: settings.scheduler,
            site: store.site()?,
            scope: settings.scope(),
            wake: Arc::new(move || waker.wake(None)),
        };
        let backend: Arc<dyn Backend> = match settings.config.backend {
            BackendKind::Dws => Arc::new(Dws::open(opening)),
            BackendKind::Local => Arc::new(Local::open(opening)),
        };
        Ok(Self { engine: Engine::new(settings, store), backend, host })
    }

    /// A turn of the engine, with its tasks started and its answers on their way.
    pub fn turn(&mut self, inputs: &mut Vec<Input>) -> Result<Output, StoreError> {
        let mut output = self.engine.turn(&*self.backend, inputs, now())?;
        for task in output.tasks.drain(..) {
            let order = task.order.clone();
            self.aside(
                move |backend| backend.apply(&order),
                |host, result| host.wake(Some(Input::Finished(task, result))),
            );
        }
        for (question, answer) in output.answers.drain(..) {
            match answer {
                Ok(Answer { value, follow_up: Some(follow_up) }) => self.aside(
                    |backend| complete(value, follow_up, backend),
                    move |host, result| {
                        host.wake(None);
                        host.answer(question.ticket, result.map_err(|fault| fault.to_string()));
                    },
                ),
                answer => self.host.answer(question.ticket, answer.map(|answer| answer.value)),
            }
        }
        Ok(output)
    }

    /// Does `work` on another thread. `deliver` hears the result even if it panics.
    fn aside<T>(
        &self,
        work: impl FnOnce(&dyn Backend) -> Result<T, Fault> + Send + 'static,
        deliver: impl FnOnce(&dyn Notify, Result<T, Fault>) + Send + 'static,
    ) {
        let (backend, host) = (self.backend.clone(), self.host.clone());
        std::thread::spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(move || work(&*backend)));
            deliver(&*host, result.unwrap_or_else(|_| Err(Fault::Transient("the back end panicked".into()))));
        });
    }
}

fn complete(mut value: Value, follow_up: FollowUp, backend: &dyn Backend) -> Result<Value, Fault> {
    match follow_up {
        FollowUp::Apply(order) => drop(backend.apply(&order)?),
        FollowUp::Token(workflow) => {
            if let Reply::Token(Some(token)) = backend.apply(&Order::Workflow(workflow, Action::Token))? {
                value["variables"]["DW_WORKFLOW_TOKEN"] = token.into();
            }
        }
        FollowUp::Problems => {
            if let Some(problems) = value["problems"].as_array_mut() {
                problems.extend(backend.problems().into_iter().map(Value::from));
            }
        }
    }
    Ok(value)
}
