//! What lies between a process and the back end.

use std::collections::VecDeque;

use fastrand::Rng;
use warren::internals::backend::Fault;
use warren::internals::engine::{Input, Task};
use warren::internals::lifecycle::{Reply, State};
use warren::internals::model::Moment;

use super::seconds;
use super::storage::Storage;

/// What becomes of a request. Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub enum Delivery {
    #[default]
    Prompt,
    /// It lands at once, and the reply takes this long.
    SlowReply(u64),
    /// It lands, and is answered, after this long.
    Delayed(u64),
    Dropped,
    ReplyLost,
    /// The sender is told that it failed, and it lands after this long.
    Late(u64),
    /// It lands again after this long.
    Duplicated(u64),
}

struct Request {
    task: Task,
    target: Option<(u64, State)>,
    lands: Moment,
    /// Who hears the reply, and when.
    listener: Option<(u64, Moment)>,
}

struct Response {
    process: u64,
    arrives: Moment,
    task: Task,
    result: Result<Reply, Fault>,
    /// The place in the back end's history that it shows to its process.
    reflects: Option<usize>,
}

#[derive(Default)]
pub struct Network {
    /// The deliveries of the next requests.
    pub script: VecDeque<Delivery>,
    /// The delivery of a request that is neither scripted nor hit by a fault.
    pub usual: Delivery,
    /// The share of requests that are hit by a fault, and the longest that one is held up.
    pub fault_rate: (f32, u64),
    /// The back end is out of reach until then.
    pub outage: Moment,
    /// The most requests that have awaited their replies at once.
    pub peak: usize,
    requests: Vec<Request>,
    responses: Vec<Response>,
}

impl Network {
    pub fn send(
        &mut self,
        process: u64,
        task: Task,
        target: Option<(u64, State)>,
        rng: &mut Rng,
        now: Moment,
    ) {
        let delivery = if now < self.outage { Delivery::Dropped } else { self.draw(rng) };
        let mut land = |after, reply_after: Option<u64>| {
            let listener = reply_after.map(|delay| (process, now + seconds(delay)));
            self.requests.push(Request { task: task.clone(), target, lands: now + seconds(after), listener });
        };
        match delivery {
            Delivery::Prompt => land(0, Some(0)),
            Delivery::SlowReply(delay) => land(0, Some(delay)),
            Delivery::Delayed(delay) => land(delay, Some(delay)),
            Delivery::Dropped => {}
            Delivery::ReplyLost => land(0, None),
            Delivery::Late(delay) => land(delay, None),
            Delivery::Duplicated(delay) => {
                land(0, Some(0));
                land(delay, None);
            }
        }
        if matches!(delivery, Delivery::Dropped | Delivery::ReplyLost | Delivery::Late(_)) {
            let result = Err(Fault::Transient("the connection was reset".into()));
            self.responses.push(Response { process, arrives: now, task, result, reflects: None });
        }
        let unlanded = self.requests.iter().filter(|request| request.listener.is_some()).count();
        self.peak = self.peak.max(unlanded + self.responses.len());
    }

    fn draw(&mut self, rng: &mut Rng) -> Delivery {
        let (share, longest) = self.fault_rate;
        if rng.f32() >= share {
            return self.script.pop_front().unwrap_or(self.usual);
        }
        let delay = rng.u64(1..=longest);
        let deliveries = [Delivery::SlowReply, Delivery::Delayed, Delivery::Late, Delivery::Duplicated]
            .map(|delivery| delivery(delay));
        *rng.choice(&[&deliveries[..], &[Delivery::Dropped, Delivery::ReplyLost]].concat()).unwrap()
    }

    /// Applies the requests that are due, whether or not their senders still live, and lets the back end work.
    pub fn land(&mut self, storage: &mut Storage, now: Moment) {
        let first_new = self.responses.len();
        for Request { task, target, listener, .. } in self.requests.extract_if(.., |it| it.lands <= now) {
            let result = storage.apply(&task.order, target, now);
            if let Some((process, arrives)) = listener {
                self.responses.push(Response { process, arrives, task, result, reflects: None });
            }
        }
        storage.work(now);
        let latest = storage.history.len() - 1;
        self.responses[first_new..].iter_mut().for_each(|response| response.reflects = Some(latest));
    }

    /// The replies that are due: for which process, and what each shows it.
    pub fn deliver(&mut self, now: Moment) -> Vec<(u64, Input, Option<usize>)> {
        let due = self.responses.extract_if(.., |response| response.arrives <= now);
        due.map(|it| (it.process, Input::Finished(it.task, it.result), it.reflects)).collect()
    }

    pub fn due(&self, now: Moment) -> Option<Moment> {
        let landings = self.requests.iter().map(|request| request.lands);
        let replies = self.responses.iter().map(|response| response.arrives);
        landings.chain(replies).chain((self.outage > now).then_some(self.outage)).min()
    }
}
