//! The real runtime against simulated agents, which prove themselves like real ones and then do no work.
//!
//! `agents serve CONFIG FIRST END` is those agents, and `agents measure CONFIG` the runtime. A node's name is its
//! loopback address.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use warren::internals::agent::channel::{self, ChannelError};
use warren::internals::agent::protocol::{self, Description, Disk, Reply, Response};
use warren::internals::config::Config;
use warren::internals::directive::Source;
use warren::internals::engine::{Input, Submission};
use warren::internals::lifecycle::{Desired, Ending, Stage};
use warren::internals::model::{self, Bytes, Health, JobId, Node, NodeName, NodeState, Scheduler};
use warren::internals::placement::Readiness;
use warren::internals::runtime::{Notice, Request, Worker, operator};

fn nodes(config: &Config) -> Vec<NodeName> {
    config.pools["disk"].nodes.clone().unwrap()
}

async fn answer(stream: TcpStream, node: &NodeName, config: &Config) -> Result<Infallible, ChannelError> {
    let (mut sender, mut receiver) =
        channel::accept(stream, node, operator(), config.munge_socket.clone()).await?;
    loop {
        let response = match receiver.receive::<protocol::Request<IgnoredAny>>().await? {
            protocol::Request::Perform { id, .. } => Response::Done { id, reply: Reply::default() },
            protocol::Request::Describe => {
                let disk = Disk { capacity: Bytes::gib(3000), ..Disk::default() };
                Response::Description(Description {
                    disks: [("disk".into(), Ok(disk))].into(),
                    ..Description::default()
                })
            }
        };
        sender.send(&response).await?;
    }
}

fn serve(config: Arc<Config>, nodes: &[NodeName]) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(4).enable_all().build().unwrap();
    for node in nodes.iter().cloned() {
        let (listener, config) =
            (runtime.block_on(TcpListener::bind((&*node, config.agent_port.get()))).unwrap(), config.clone());
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = answer(stream, &node, &config).await;
            }
        });
    }
    println!("listening");
    std::io::stdin().lines().count();
}

/// Of all this process's threads.
fn cpu() -> Duration {
    let fields = std::fs::read_to_string("/proc/self/stat").unwrap();
    Duration::from_millis(
        fields.split(' ').skip(13).take(2).map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum(),
    )
}

fn measure(config: Arc<Config>) {
    let (nodes, (notify, notices)) = (nodes(&config), mpsc::channel());
    let worker = Worker::start(Scheduler::Flux, move |notice| _ = notify.send(notice)).unwrap();
    let turns = || {
        notices
            .iter()
            .filter_map(|notice| if let Notice::Turn(output, _) = notice { Some(output) } else { None })
    };
    let timed = |work: &dyn Fn()| {
        let (began, before) = (Instant::now(), cpu());
        work();
        json!({ "wall": began.elapsed().as_secs_f64(), "cpu": (cpu() - before).as_secs_f64() })
    };
    let connect = timed(&|| {
        let node = |name: &NodeName| Node {
            name: name.clone(),
            cores: 4,
            gpus: 0,
            features: Vec::new(),
            resources: BTreeMap::new(),
            state: NodeState::Up,
        };
        worker.send(Request::Configure(Ok(config.clone())));
        let cluster = Input::Cluster(Arc::new(Vec::from_iter(nodes.iter().map(node)).into()));
        worker.send(Request::Report(vec![cluster, Input::AllJobs(BTreeSet::new())]));
        let mut snapshots = turns().filter_map(|output| output.snapshot);
        snapshots.find(|it| it.node_map.topology.rabbits().iter().all(|disk| disk.health == Health::Ready));
    });
    let source = Source::of_attribute("#DW jobdw type=xfs capacity=10GiB name=scratch");
    let draft = Submission::draft(1000, source, model::Request::nodes(nodes.len() as u32));
    let job = Arc::new(Submission { id: JobId(1), label: "1".into(), ..draft });
    let pass = |stage: Stage, is_done: fn(&Desired) -> bool| {
        worker.send(Request::Report(vec![Input::Job(job.clone(), stage)]));
        let mut decisions = turns().flat_map(|output| output.decisions.into_values());
        decisions.find(|decision| {
            decision.failure.as_ref().map_or(is_done(&decision.desired), |why| panic!("{why}"))
        });
    };
    let start = timed(&|| {
        pass(Stage::Queued(Readiness::Eligible), |desired| matches!(desired, Desired::Schedule(_)));
        pass(Stage::Granted(nodes.clone()), |desired| matches!(desired, Desired::Run(_)));
    });
    let clean =
        timed(&|| pass(Stage::Ended(Ending::Succeeded), |desired| matches!(desired, Desired::Release(_))));
    println!("{}", json!({ "connect": connect, "start": start, "clean": clean }));
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let load = |path: &str| Arc::new(Config::load(path.as_ref()).unwrap());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", config, first, end] => {
            serve(load(config), &nodes(&load(config))[first.parse().unwrap()..end.parse().unwrap()])
        }
        ["measure", config] => measure(load(config)),
        _ => eprintln!("scripts/bench runs this"),
    }
}
