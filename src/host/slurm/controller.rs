//! Reading and changing things in slurmctld. One thread does it all, so reads are reported in the order made.

use std::collections::{BTreeMap, HashSet};

use super::command::CommandError;
use super::nodes;
use super::queue::{self, Row};
use super::slurm_conf::SlurmConf;
use super::update::{self, Change};
use crate::engine::NodeOrder;
use crate::model::{Cluster, JobId, Moment, NodeSet};
use crate::runtime::now;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Work {
    ReadQueue,
    ReadJobs(Vec<JobId>),
    /// Carries the orders out first.
    ReadNodes {
        orders: Vec<NodeOrder>,
        with_reservations: bool,
    },
    ReadConf,
    /// Each job's id and label, and what to change.
    Update(Vec<(JobId, String, Change)>),
}

pub(super) enum Done {
    Queue {
        rows: Vec<Row>,
        nodes: Option<(Cluster, NodeSet)>,
        began: Moment,
    },
    Jobs(Vec<Row>),
    Nodes(Cluster, NodeSet),
    Conf(SlurmConf),
    /// Each change, and whether it was made.
    Updated(Vec<(JobId, Change, bool)>),
}

#[derive(Default)]
pub(super) struct Controller {
    major_version: u32,
    /// Those of the nodes, when they were last read.
    features: HashSet<String>,
}

impl Controller {
    pub fn carry_out(&mut self, work: Work) -> Result<Done, CommandError> {
        let began = now();
        Ok(match work {
            Work::ReadQueue => {
                let rows = queue::read(None, self.major_version)?;
                // A job would be refused for naming a reservation or a partition made since the nodes were read.
                let with_reservations = rows.iter().any(Row::needs_a_reservation);
                let is_known =
                    |row: &Row| row.wanted.partition_features().all(|it| self.features.contains(&it));
                let is_stale = with_reservations || !rows.iter().filter(|row| row.is_waiting()).all(is_known);
                let nodes = is_stale.then(|| self.read_nodes(with_reservations)).transpose()?;
                Done::Queue { rows, nodes, began }
            }
            Work::ReadJobs(jobs) => {
                let rows = jobs.into_iter().map(|job| queue::read(Some(job), self.major_version));
                Done::Jobs(rows.collect::<Result<Vec<_>, _>>()?.concat())
            }
            Work::ReadNodes { orders, with_reservations } => {
                let failures = orders.iter().filter_map(|order| update::order_nodes(order).err());
                failures.for_each(|error| tracing::warn!("{error}"));
                let (cluster, busy) = self.read_nodes(with_reservations)?;
                Done::Nodes(cluster, busy)
            }
            Work::ReadConf => {
                let conf = SlurmConf::from_controller()?;
                self.major_version = conf.major_version().unwrap_or_default();
                Done::Conf(conf)
            }
            Work::Update(changes) => Done::Updated(update_jobs(changes)),
        })
    }

    fn read_nodes(&mut self, with_reservations: bool) -> Result<(Cluster, NodeSet), CommandError> {
        let (cluster, busy) = nodes::read(with_reservations)?;
        self.features = cluster.nodes().iter().flat_map(|node| node.features.clone()).collect();
        Ok((cluster, busy))
    }
}

/// One command serves all the jobs that need the same change.
fn update_jobs(changes: Vec<(JobId, String, Change)>) -> Vec<(JobId, Change, bool)> {
    let mut alike: BTreeMap<Change, (Vec<JobId>, Vec<String>)> = BTreeMap::new();
    for (id, label, change) in changes {
        alike.entry(change).or_default().extend([(id, label)]);
    }
    let apply = |(change, (ids, labels)): (Change, (Vec<JobId>, Vec<String>))| {
        // Most likely a job has just started or ended, which the next read will show.
        let made =
            change.apply(&labels).inspect_err(|error| tracing::debug!("jobs {labels:?}: {error}")).is_ok();
        ids.into_iter().map(move |id| (id, change.clone(), made))
    };
    alike.into_iter().flat_map(apply).collect()
}
