//! Marks nodes in Fluxion with a property, so that one request keeps a whole queue off them. Pure.
//!
//! Fluxion forgets properties when it restarts. It says so only to those who follow it, so the marks are also
//! renewed at every tick.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::io;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::{Cluster, NodeSet, NodeState};

pub(super) const PROPERTY: &str = "warren-closed";

#[derive(Default)]
pub(super) struct Marks {
    /// The nodes that the calls are to leave marked. `None` before the first call.
    target: Option<NodeSet>,
    cluster: Arc<Cluster>,
    layout: Layout,
    /// Still to be made. The last stays, to be repeated, if it is [`Call::Mark`].
    calls: VecDeque<Call>,
    timing: Timing,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Timing {
    #[default]
    Due,
    InFlight,
    AtNextTick,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Changing,
    InForce,
    /// The scheduler is not Fluxion, or is away, or has refused.
    Failed,
    /// Fluxion has stopped, and will start without them.
    Lost,
}

/// Fluxion knows a node by its path in the graph.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Layout {
    /// As Fluxion makes it when the site supplies none. Assumed until a path proves wrong.
    #[default]
    Flat,
    /// Paths must be searched for by name, which holds Fluxion's thread for seconds on a large machine.
    Unknown,
}

enum Call {
    Find,
    Unmark(Vec<String>),
    /// Fluxion looks at its queue again when told that its root is up, but not when a property goes.
    Wake(String),
    Mark(Vec<String>),
}

impl Marks {
    /// Whether exactly these nodes are known to be marked.
    pub fn are_on(&self, closed: &NodeSet) -> bool {
        self.state == State::InForce && self.target.as_ref() == Some(closed)
    }

    pub fn have_failed(&self) -> bool {
        matches!(self.state, State::Failed | State::Lost)
    }

    /// Whether a restart of Fluxion would lose any.
    pub fn are_any_on(&self) -> bool {
        !self.have_failed() && self.target.as_ref().is_some_and(|target| !target.is_empty())
    }

    pub fn lose(&mut self) {
        if self.are_any_on() {
            self.state = State::Lost;
        }
    }

    /// Asks again without waiting for a tick. A request that is always on its way reaches the next Fluxion
    /// before the job manager, on this same thread, can have sent it a job.
    pub fn hurry(&mut self) {
        if self.state == State::Lost {
            self.tick();
        }
    }

    pub fn would_change(&self, target: &NodeSet) -> bool {
        *target != self.target.clone().unwrap_or_default()
    }

    pub fn set_target(&mut self, closed: &NodeSet, cluster: &Arc<Cluster>) {
        if self.timing != Timing::InFlight && self.target.as_ref() != Some(closed) {
            (self.target, self.timing) = (Some(closed.clone()), Timing::Due);
            (self.calls, self.cluster) = ([Call::Find].into(), cluster.clone());
            if self.state == State::InForce {
                self.state = State::Changing;
            }
        }
    }

    /// True if a request has fallen due.
    pub fn tick(&mut self) -> bool {
        if self.timing == Timing::AtNextTick {
            self.timing = Timing::Due;
        }
        self.timing == Timing::Due && !self.calls.is_empty()
    }

    /// The request to send now. Its response must come to [`Self::handle_response`].
    pub fn next_request(&mut self) -> Option<(&'static CStr, Value)> {
        let request = match self.calls.front().filter(|_| self.timing == Timing::Due)? {
            Call::Find => {
                let sought =
                    self.target.as_ref().filter(|set| self.layout != Layout::Flat && !set.is_empty());
                let names = sought.map(|closed| format!(" or names={}", self.cluster.hostlist(closed)));
                let criteria = format!("property={PROPERTY}{}", names.unwrap_or_default());
                (c"sched-fluxion-resource.find", json!({ "criteria": criteria, "format": "jgf" }))
            }
            Call::Unmark(paths) => (
                c"sched-fluxion-resource.remove_property",
                json!({ "resource_path": paths, "key": PROPERTY }),
            ),
            Call::Wake(path) => {
                (c"sched-fluxion-resource.set_status", json!({ "resource_path": path, "status": "up" }))
            }
            Call::Mark(paths) => (
                c"sched-fluxion-resource.set_property",
                json!({ "sp_resource_path": paths, "sp_keyval": format!("{PROPERTY}=1") }),
            ),
        };
        self.timing = Timing::InFlight;
        Some(request)
    }

    pub fn handle_response(&mut self, response: io::Result<String>) {
        self.timing = Timing::AtNextTick;
        let Err(error) = response.and_then(|response| self.advance(&response)) else { return };
        match error.raw_os_error() {
            Some(libc::ENOSYS) if self.state == State::Lost => {}
            Some(libc::ENOSYS) => self.state = State::Failed,
            Some(libc::ENOENT) if self.layout == Layout::Flat => {
                (self.layout, self.timing, self.calls) = (Layout::Unknown, Timing::Due, [Call::Find].into());
            }
            _ => {
                tracing::warn!("cannot mark nodes in Fluxion, so each queued job is kept off them: {error}");
                (self.state, self.calls) = (State::Failed, VecDeque::new());
            }
        }
    }

    fn advance(&mut self, response: &str) -> io::Result<()> {
        match self.calls.pop_front() {
            Some(Call::Find) => {
                let closed = self.target.clone().unwrap_or_default();
                self.calls = changes(response, &closed, &self.cluster, self.layout)?;
            }
            Some(renewal @ Call::Mark(_)) => {
                (self.calls, self.state) = ([renewal].into(), State::InForce);
                return Ok(());
            }
            Some(Call::Unmark(_) | Call::Wake(_)) | None => {}
        }
        self.timing = Timing::Due;
        if self.calls.is_empty() {
            self.state = State::InForce;
        }
        Ok(())
    }
}

/// The response to [`Call::Find`]: the nodes that matched, and the vertices above them.
#[derive(Deserialize)]
struct Found {
    #[serde(rename = "R")]
    resources: Option<Resources>,
}

#[derive(Deserialize)]
struct Resources {
    graph: Graph,
}

#[derive(Deserialize)]
struct Graph {
    nodes: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    metadata: Vertex,
}

#[derive(Deserialize)]
struct Vertex {
    r#type: String,
    rank: Option<i64>,
    paths: Paths,
}

#[derive(Deserialize)]
struct Paths {
    containment: String,
}

/// The calls that leave just the `closed` nodes marked.
fn changes(found: &str, closed: &NodeSet, cluster: &Cluster, layout: Layout) -> io::Result<VecDeque<Call>> {
    let Found { resources } = serde_json::from_str(found)?;
    let (mut to_mark, mut to_unmark, mut root, mut seen) = (Vec::new(), Vec::new(), None, NodeSet::default());
    for Entry { metadata: vertex } in resources.into_iter().flat_map(|resources| resources.graph.nodes) {
        let path = vertex.paths.containment;
        match (vertex.r#type.as_str(), vertex.rank.and_then(|rank| usize::try_from(rank).ok())) {
            ("node" | "storage_node", Some(rank)) if closed.contains(rank) => {
                seen.insert(rank);
                to_mark.push(path);
            }
            ("node" | "storage_node", _) => to_unmark.push(path),
            _ if path.rfind('/') == Some(0) => root = Some(path),
            _ => {}
        }
    }
    let missed = &(closed - &seen) - &cluster.those(|node| node.state == NodeState::Excluded);
    if layout == Layout::Unknown && !missed.is_empty() {
        return Err(io::Error::other(format!("its graph lacks {:.60}", cluster.hostlist(&missed))));
    }
    let unmarked = missed.iter().filter_map(|rank| cluster.nodes().get(rank));
    to_mark.extend(unmarked.map(|node| format!("/cluster0/{}", node.name)));
    let mut calls = VecDeque::new();
    if !to_unmark.is_empty() {
        calls.push_back(Call::Unmark(to_unmark));
        calls.extend(root.map(Call::Wake));
    }
    calls.extend((!to_mark.is_empty()).then_some(Call::Mark(to_mark)));
    Ok(calls)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::model::Node;

    pub fn cluster(nodes: usize) -> Arc<Cluster> {
        let node = |rank| Node {
            name: format!("c{rank}").into(),
            cores: 1,
            gpus: 0,
            resources: Default::default(),
            features: Vec::new(),
            state: NodeState::Up,
        };
        Arc::new((0..nodes).map(node).collect::<Vec<_>>().into())
    }

    /// Answers as a Fluxion would that finds these ranks under `/top`. Gives each request's method and payload.
    pub fn serve(marks: &mut Marks, found: &str) -> Vec<(String, Value)> {
        let vertex = |kind, rank: i64, path: String| json!({ "metadata": { "type": kind, "rank": rank, "paths": { "containment": path } } });
        let found: NodeSet = found.parse().unwrap();
        let nodes = found.iter().map(|rank| vertex("node", rank as i64, format!("/top/c{rank}")));
        let nodes: Vec<_> = nodes.chain([vertex("cluster", -1, "/top".into())]).collect();
        let answer = || {
            let (topic, payload) = marks.next_request()?;
            marks.handle_response(match payload.to_string().contains("/cluster0") {
                true => Err(io::Error::from_raw_os_error(libc::ENOENT)),
                false => Ok(json!({ "R": { "graph": { "nodes": nodes } } }).to_string()),
            });
            Some((topic.to_string_lossy().replace("sched-fluxion-resource.", ""), payload))
        };
        std::iter::from_fn(answer).collect()
    }

    fn with_target(closed: &str) -> (Marks, NodeSet) {
        let (mut marks, closed) = (Marks::default(), closed.parse().unwrap());
        marks.set_target(&closed, &cluster(8));
        (marks, closed)
    }

    #[test]
    fn stale_marks_go_and_fresh_ones_are_renewed() {
        let (mut marks, closed) = with_target("2-3");
        let requests = serve(&mut marks, "2-3,7");
        let methods: Vec<_> = requests.iter().map(|(method, _)| method).collect();
        assert_eq!(methods, ["find", "remove_property", "set_status", "set_property"]);
        assert_eq!(requests[1].1["resource_path"], json!(["/top/c7"]));
        assert_eq!(requests[3].1["sp_resource_path"], json!(["/top/c2", "/top/c3"]));
        assert!(marks.are_on(&closed));
        marks.tick();
        assert_eq!(serve(&mut marks, ""), requests[3..]);
    }

    #[test]
    fn marks_fail_while_fluxion_is_away_and_come_back_with_it() {
        let (mut marks, closed) = with_target("2");
        serve(&mut marks, "2");
        marks.tick();
        marks.next_request().unwrap();
        marks.handle_response(Err(io::Error::from_raw_os_error(libc::ENOSYS)));
        assert!(marks.have_failed() && marks.next_request().is_none());
        marks.tick();
        assert_eq!(serve(&mut marks, "")[0].0, "set_property");
        assert!(marks.are_on(&closed));
    }

    #[test]
    fn marks_that_fluxion_has_lost_are_sent_again_without_a_pause() {
        let (mut marks, closed) = with_target("2");
        serve(&mut marks, "2");
        marks.lose();
        for _ in 0..2 {
            marks.hurry();
            marks.next_request().unwrap();
            marks.handle_response(Err(io::Error::from_raw_os_error(libc::ENOSYS)));
        }
        assert!(marks.have_failed());
        marks.hurry();
        serve(&mut marks, "");
        assert!(marks.are_on(&closed));
    }

    #[test]
    fn names_are_searched_for_only_when_a_path_proves_wrong_and_must_then_be_found() {
        let (mut marks, _) = with_target("2-3");
        let payloads: Vec<_> = serve(&mut marks, "2").into_iter().map(|(_, payload)| payload).collect();
        let [first, guess, second] = payloads.try_into().unwrap();
        assert_eq!(first["criteria"], "property=warren-closed");
        assert_eq!(guess["sp_resource_path"], json!(["/top/c2", "/cluster0/c3"]));
        assert_eq!(second["criteria"], "property=warren-closed or names=c[2-3]");
        marks.tick();
        assert!(marks.have_failed() && marks.next_request().is_none());
    }
}
