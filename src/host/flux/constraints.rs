//! Which ranks to write into a job, so that no one event rewrites a long queue. Pure.
//!
//! Flux keeps a constraint in each job, and a rewrite costs the broker milliseconds. So in a long queue, jobs
//! that may run on any rabbit are kept off unfit and full rabbits by [`Marks`], and most are told of extra nodes only as
//! the queue moves.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::jobspec::Ranks;
use super::marks::Marks;
use crate::engine::Avoided;
use crate::model::{Cluster, JobId, NodeSet};

/// So many jobs can be rewritten within one tick, which is as quickly as lost marks are noticed.
pub(super) const LONG_QUEUE: usize = 100;

#[derive(Default)]
pub(super) struct Constraints {
    cluster: Arc<Cluster>,
    all: NodeSet,
    /// Those avoided by most are marked. `None` until the engine has planned.
    avoided: Option<Avoided>,
    pub marks: Marks,
    /// Whether there has been a job that the marks could serve.
    wants_marks: bool,
    /// The jobs that have been given extra nodes since there was last nothing to do.
    widened: BTreeSet<JobId>,
    /// Jobs that could have more nodes than their constraints allow.
    pub lagging: BTreeSet<JobId>,
}

/// A job that may be given nodes.
#[derive(Clone, Copy)]
pub(super) struct Schedulable<'a> {
    pub id: JobId,
    /// What the scheduler is going by, if it is being asked about the job.
    pub in_force: Option<&'a Ranks>,
    /// `None` is any.
    pub allowed: Option<&'a NodeSet>,
    /// As in its [`Pick`](crate::placement::Pick).
    pub spare_nodes: Option<u32>,
}

impl Constraints {
    /// This and the next say whether every job must be looked at again.
    pub fn take_cluster(&mut self, cluster: Arc<Cluster>) -> bool {
        let is_resized = cluster.nodes().len() != self.cluster.nodes().len();
        (self.all, self.cluster) = (cluster.all(), cluster);
        is_resized
    }

    pub fn take_avoided(&mut self, avoided: Avoided) -> bool {
        self.avoided.replace(avoided.clone()) != Some(avoided)
    }

    pub fn has_stale_marks(&self) -> bool {
        self.avoided.as_ref().is_some_and(|avoided| self.marks.would_change(&avoided.by_most))
    }

    /// `is_idle` says that every decision has been carried out. Marks change only then: Fluxion would deny a job
    /// that cannot do without a node that is marked, and would misplace one that still relies on a mark.
    pub fn plan_marks(&mut self, jobs: usize, is_idle: bool) {
        self.wants_marks |= jobs >= LONG_QUEUE;
        if is_idle {
            self.widened.clear();
        }
        if let Some(avoided) =
            self.avoided.as_ref().filter(|_| self.wants_marks && (is_idle || !self.has_stale_marks()))
        {
            self.marks.set_target(&avoided.by_most, &self.cluster);
        }
    }

    /// What the job's constraint should say, in a queue of so many `jobs`.
    pub fn ranks(&mut self, job: Schedulable, jobs: usize) -> Ranks {
        self.lagging.remove(&job.id);
        let exact = job.allowed.map(|nodes| Ranks::of(nodes, &self.all)).unwrap_or_default();
        let Some(spare_nodes) = job.spare_nodes else { return exact };
        let allowed = job.allowed.unwrap_or(&self.all).clone();
        let is_still_valid = |written: &&Ranks| {
            **written == exact || self.is_still_valid(job.id, written, &allowed, spare_nodes)
        };
        if let Some(written) = job.in_force.filter(is_still_valid) {
            return written.clone();
        }
        let marks_suit = |Avoided { by_all, by_most }: &&Avoided| {
            jobs >= LONG_QUEUE && self.marks.are_on(by_most) && (by_most & &allowed).is_subset(by_all)
        };
        match self.avoided.as_ref().filter(marks_suit) {
            Some(avoided) => Ranks::Unmarked(&(&self.all - &allowed) - &avoided.by_most),
            None => exact,
        }
    }

    fn is_still_valid(&mut self, id: JobId, written: &Ranks, allowed: &NodeSet, spare_nodes: u32) -> bool {
        self.wants_marks |= matches!(written, Ranks::Unmarked(_));
        let Some(Avoided { by_all, by_most }) = &self.avoided else { return true };
        let (has, could_have) = match written {
            Ranks::Only(ranks) => (ranks.clone(), allowed.clone()),
            Ranks::Unmarked(avoided) if !self.marks.have_failed() => {
                (&(&self.all - avoided) - by_most, allowed - by_all)
            }
            Ranks::AllBut(avoided) | Ranks::Unmarked(avoided) => (&self.all - avoided, allowed.clone()),
        };
        let is_at_the_front = self.widened.len() < LONG_QUEUE || self.widened.contains(&id);
        match has.is_subset(&could_have).then(|| could_have.len() - has.len()) {
            Some(0) => true,
            Some(withheld) if withheld <= spare_nodes.into() && !is_at_the_front => {
                self.lagging.insert(id);
                true
            }
            Some(_) => {
                self.widened.insert(id);
                false
            }
            None => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::marks::tests::{cluster, serve};
    use super::*;

    const JOBS: usize = 1000;

    fn set(ranks: &str) -> NodeSet {
        ranks.parse().unwrap()
    }

    fn closed(ranks: &str) -> Avoided {
        Avoided { by_all: set(ranks), by_most: set(ranks) }
    }

    /// On 16 nodes, with these marked.
    fn constraints(ranks: &str) -> Constraints {
        let mut constraints = Constraints::default();
        constraints.take_cluster(cluster(16));
        constraints.take_avoided(closed(ranks));
        constraints.plan_marks(JOBS, true);
        serve(&mut constraints.marks, ranks);
        constraints
    }

    /// How many of a long queue of like jobs are rewritten.
    fn rewritten(
        constraints: &mut Constraints,
        written: &Ranks,
        allowed: &str,
        spare_nodes: Option<u32>,
    ) -> usize {
        let allowed = set(allowed);
        let job =
            |id| Schedulable { id: JobId(id), in_force: Some(written), allowed: Some(&allowed), spare_nodes };
        (0..JOBS as u64).filter(|&id| constraints.ranks(job(id), JOBS) != *written).count()
    }

    #[test]
    fn only_a_job_that_may_run_anywhere_in_a_long_queue_relies_on_marks() {
        let allowed = set("4-14");
        let new =
            |spare_nodes| Schedulable { id: JobId(1), in_force: None, allowed: Some(&allowed), spare_nodes };
        let (mut constraints, exact) = (constraints("0-3"), Ranks::AllBut(set("0-3,15")));
        assert_eq!(constraints.ranks(new(Some(0)), JOBS), Ranks::Unmarked(set("15")));
        assert_eq!(constraints.ranks(new(Some(0)), LONG_QUEUE - 1), exact);
        assert_eq!(constraints.ranks(new(None), JOBS), exact);
        constraints.take_avoided(closed("0"));
        assert_eq!(constraints.ranks(new(Some(0)), JOBS), exact, "stale marks could leave it too few nodes");
    }

    #[test]
    fn closing_nodes_rewrites_jobs_only_if_marking_fails() {
        let (mut constraints, written) = (constraints(""), Ranks::Unmarked(set("")));
        constraints.take_avoided(closed("0-3"));
        constraints.plan_marks(JOBS, false);
        assert!(constraints.marks.next_request().is_none(), "jobs may have yet to be parked");
        assert_eq!(rewritten(&mut constraints, &written, "4-15", Some(8)), 0);
        constraints.plan_marks(JOBS, true);
        serve(&mut constraints.marks, "");
        assert_eq!(rewritten(&mut constraints, &written, "4-15", Some(8)), JOBS);
    }

    #[test]
    fn a_rabbit_that_is_full_for_most_jobs_rewrites_only_those_that_need_its_nodes() {
        let (mut constraints, written) = (constraints(""), Ranks::Unmarked(set("")));
        constraints.take_avoided(Avoided { by_all: set(""), by_most: set("0-3") });
        assert_eq!(rewritten(&mut constraints, &written, "4-15", Some(8)), 0);
        constraints.plan_marks(JOBS, true);
        serve(&mut constraints.marks, "0-3");
        assert_eq!(rewritten(&mut constraints, &written, "0-15", Some(3)), JOBS);
        let smaller = Schedulable { id: JobId(1), in_force: None, allowed: None, spare_nodes: Some(8) };
        assert_eq!(constraints.ranks(smaller, JOBS), Ranks::default());

        constraints.take_avoided(closed(""));
        constraints.plan_marks(JOBS, false);
        assert!(constraints.marks.are_on(&set("0-3")), "a larger job may still rely on them");
    }

    #[test]
    fn extra_nodes_go_to_the_front_and_to_jobs_that_may_need_them() {
        for written in [Ranks::Unmarked(set("0-3")), Ranks::AllBut(set("0-3")), Ranks::Only(set("4-15"))] {
            let mut constraints = constraints("");
            assert_eq!(rewritten(&mut constraints, &written, "0-15", Some(4)), LONG_QUEUE);
            assert_eq!(constraints.lagging.first(), Some(&JobId(LONG_QUEUE as u64)));
            assert_eq!(rewritten(&mut constraints, &written, "0-15", Some(3)), JOBS);
            assert_eq!(
                rewritten(&mut constraints, &written, "0-14", Some(8)),
                JOBS,
                "a lost node cannot wait"
            );
        }
    }
}
