//! What an agent refuses. Each refusal is logged, and changes nothing.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::{Value, json};
use warren::internals::agent::channel::{self, ChannelError};
use warren::internals::agent::protocol::{Reply, Request, Response};
use warren::internals::lifecycle::State;

use crate::agents::{Agents, address};
use crate::{SCRATCH, runtime};

const NODE: &str = "compute0";

fn make() -> Value {
    let owner = json!({ "uid": 1000, "gid": 1000 });
    let volume =
        json!({ "id": "ab", "name": null, "kind": "raw", "owner": owner, "bytes": 4096, "slices": ["s"] });
    json!({ "workflow": "job", "owner": owner, "step": "make", "parts": [{ "directive": 0, "pool": "disk", "volume": volume }] })
}

impl Agents {
    fn dial(&self) -> TcpStream {
        TcpStream::connect(address(NODE, self.port)).unwrap()
    }

    /// Gives one task, as the runtime would to the agent of `node`.
    fn perform(&self, stream: TcpStream, node: &str, task: Value) -> Result<Reply, ChannelError> {
        stream.set_nonblocking(true).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let stream = tokio::net::TcpStream::from_std(stream).unwrap();
            let (mut sender, mut receiver) =
                channel::connect(stream, &node.into(), self.config().munge_socket).await?;
            sender.send(&json!({ "from_a_later_release": 1 })).await?;
            sender.send(&Request::Perform { id: 1, task }).await?;
            match receiver.receive().await? {
                Response::Done { id: 1, reply } => Ok(reply),
                other => panic!("{other:?}"),
            }
        })
    }

    /// A connection to the agent on which each of our messages, with its number, goes through `edit`.
    fn dial_through(&self, mut edit: impl FnMut(usize, Vec<u8>) -> Vec<u8> + Send + 'static) -> TcpStream {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(relay.local_addr().unwrap()).unwrap();
        let (mut near, mut far) = (relay.accept().unwrap().0, self.dial());
        let (mut back_from, mut back_to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        thread::spawn(move || {
            (std::io::copy(&mut back_from, &mut back_to), back_to.shutdown(std::net::Shutdown::Both))
        });
        thread::spawn(move || -> std::io::Result<()> {
            (0..).try_for_each(|number| {
                let mut length = [0; 4];
                near.read_exact(&mut length)?;
                let mut message = [&length[..], &vec![0; u32::from_be_bytes(length) as usize]].concat();
                near.read_exact(&mut message[4..])?;
                far.write_all(&edit(number, message))
            })
        });
        ours
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        self.await_log(NODE, words);
        self.assert_nothing_is_left();
    }
}

fn await_closing(mut stream: TcpStream) {
    stream.read_to_end(&mut Vec::new()).ok();
}

#[test]
fn only_the_runtimes_user_is_obeyed_and_only_about_this_node() {
    let Some(agents) = Agents::start(&[NODE]) else { return };
    assert!(matches!(agents.perform(agents.dial(), "compute9", make()), Err(ChannelError::Refused(_))));
    agents.assert_refused("the credential is for compute9");
    agents.edit_config("runtime_user = 'root'", "runtime_user = 'nobody'");
    assert!(matches!(agents.perform(agents.dial(), NODE, make()), Err(ChannelError::Refused(_))));
    agents.assert_refused("the credential is uid 0's, and this agent obeys only uid 65534");
    runtime(&agents).until_health(NODE, "obeys only uid 65534; see rabbit.runtime_user");
}

#[test]
fn an_altered_or_replayed_message_ends_the_connection() {
    let Some(mut agents) = Agents::start(&[NODE]) else { return };
    let flip = |number, mut message: Vec<u8>| {
        message[40] ^= u8::from(number == 2);
        message
    };
    let repeat = |number, message: Vec<u8>| message.repeat(if number == 1 { 2 } else { 1 });
    for edit in [flip, repeat] {
        agents.start_agent(NODE);
        agents.await_agent(NODE);
        assert!(agents.perform(agents.dial_through(edit), NODE, make()).is_err());
        agents.assert_refused("a message was altered or replayed");
    }
}

#[test]
fn a_recorded_connection_cannot_be_played_again() {
    let Some(agents) = Agents::start(&[NODE]) else { return };
    let (recorder, recording) = std::sync::mpsc::channel();
    let record = move |_, message: Vec<u8>| recorder.send(message.clone()).map(|()| message).unwrap();
    assert_eq!(agents.perform(agents.dial_through(record), NODE, make()).unwrap(), Reply::default());
    let recording = recording.try_iter().collect::<Vec<_>>().concat();
    assert!(!String::from_utf8_lossy(&recording).contains("workflow"));
    let mut release = make();
    release["step"] = json!({ "release": { "remove": ["ab"] } });
    agents.perform(agents.dial(), NODE, release).unwrap();

    let mut stream = agents.dial();
    stream.write_all(&recording).unwrap();
    await_closing(stream);
    agents.assert_refused("Replayed credential");
}

#[test]
fn oversized_slow_and_idle_connections_are_closed_and_keep_nobody_out() {
    let Some(agents) = Agents::start(&[NODE]) else { return };
    let mut oversized = agents.dial();
    oversized.write_all(&u32::MAX.to_be_bytes()).unwrap();
    await_closing(oversized);
    agents.assert_refused("a message has 4294967295 bytes, and the limit is 4096");
    assert!(agents.perform(agents.dial(), NODE, json!("x".repeat(4 << 20))).is_err());
    agents.assert_refused("the limit is 4194304");

    let idle = Vec::from_iter((0..100).map(|_| agents.dial()));
    let mut runtime = runtime(&agents);
    runtime.run("job", &[SCRATCH], &[NODE], State::PreRun);
    runtime.finish("job");
    agents.assert_refused("too many other connections");
    let cut_short =
        |number, message: Vec<u8>| message[..if number == 2 { 9 } else { message.len() }].to_vec();
    assert!(agents.perform(agents.dial_through(cut_short), NODE, make()).is_err());
    idle.into_iter().for_each(await_closing);
    agents.assert_refused("a message took more than 10 s");
}

#[test]
fn a_task_that_reaches_outside_the_agents_pools_is_refused() {
    let Some(agents) = Agents::start(&[NODE]) else { return };
    let cases = [
        ("/workflow", json!("../../etc"), "is not the name of a file"),
        ("/parts/0/volume/id", json!("/etc"), "is not the name of a file"),
        ("/parts/0/volume/id", json!(".."), "is not the name of a file"),
        ("/parts/0/volume/slices/0", json!("a/../../b"), "is not the name of a file"),
        ("/parts/0/pool", json!("/etc"), "has no pool /etc"),
        ("/parts/0/volume/bytes", json!(u64::MAX), "is more than this node's configuration gives"),
        ("/step", json!("from_a_later_release"), "cannot read the task"),
    ];
    for (field, value, words) in cases {
        let mut task = make();
        *task.pointer_mut(field).unwrap() = value;
        let failure = agents.perform(agents.dial(), NODE, task).unwrap().failure.unwrap();
        assert!(failure.message.contains(words), "{field}: {failure:?}");
        agents.assert_refused(&failure.message);
    }
}
