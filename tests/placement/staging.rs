//! Choosing nodes for a job that copies in without them.

use warren::internals::model::{NodeSet, NodeState};

use warren::internals::placement::QueueState;

use crate::script::jobdw;
use crate::site::Site;

/// Every node is busy.
fn busy(rabbits: usize, gib: u64) -> Site {
    let mut site = Site::new(rabbits, 1, gib);
    (site.policy.stages_ahead, site.busy) = (true, NodeSet::first(rabbits));
    site
}

fn copies_in(gib: u64) -> String {
    format!("{}; copy_in source=/lus/in destination=$DW_JOB_scratch", jobdw("xfs", gib))
}

impl Site {
    fn staged(&mut self) -> Vec<u64> {
        self.settle();
        self.jobs
            .iter()
            .filter(|(_, job)| matches!(job.queue_state, QueueState::Holding(..)))
            .map(|(id, _)| *id)
            .collect()
    }
}

#[test]
fn only_the_next_two_jobs_for_a_node_are_staged() {
    let mut site = busy(1, 1000);
    (1..=4).for_each(|id| _ = site.submit(id, 1, &copies_in(10)));
    assert_eq!(site.staged(), [1, 2]);
    site.expect(1, "go n0");
    site.expect(3, "wait: …");
    site.finish(1);
    assert_eq!(site.staged(), [2, 3]);
}

#[test]
fn nothing_is_staged_beyond_the_ledger_or_into_space_that_an_earlier_job_needs() {
    let mut site = busy(1, 100);
    (1..=2).for_each(|id| _ = site.submit(id, 1, &copies_in(60)));
    assert_eq!(site.staged(), [1]);

    let mut site = busy(1, 100);
    site.submit(1, 1, &jobdw("xfs", 80));
    site.submit(2, 1, &copies_in(60));
    assert_eq!(site.staged(), [0; 0]);
    site.expect(1, "go …");
}

#[test]
fn a_staged_job_whose_node_fails_gives_up_what_was_staged() {
    let mut site = busy(2, 100);
    site.submit(1, 1, &copies_in(10));
    site.expect(1, "go n0");
    site.edit_nodes(|nodes| nodes[0].state = NodeState::Down);
    site.expect(1, "unstage");
}
