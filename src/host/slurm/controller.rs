//! Reading and changing things in slurmctld. One thread does it all, so reads are reported in the order made.

use std::collections::BTreeMap;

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

pub(super) fn carry_out(work: Work, major_version: u32) -> Result<Done, CommandError> {
    let began = now();
    Ok(match work {
        Work::ReadQueue => {
            let rows = queue::read(None, major_version)?;
            // A job would be refused for naming a reservation that was made since the nodes were read.
            let nodes = rows.iter().any(Row::needs_a_reservation).then(|| nodes::read(true)).transpose()?;
            Done::Queue { rows, nodes, began }
        }
        Work::ReadJobs(jobs) => {
            let rows: Result<Vec<_>, _> =
                jobs.into_iter().map(|job| queue::read(Some(job), major_version)).collect();
            Done::Jobs(rows?.concat())
        }
        Work::ReadNodes { orders, with_reservations } => {
            let failures = orders.iter().filter_map(|order| update::order_nodes(order).err());
            failures.for_each(|error| tracing::warn!("{error}"));
            let (cluster, busy) = nodes::read(with_reservations)?;
            Done::Nodes(cluster, busy)
        }
        Work::ReadConf => Done::Conf(SlurmConf::from_controller()?),
        Work::Update(changes) => Done::Updated(update_jobs(changes)),
    })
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
