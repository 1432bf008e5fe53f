//! `warren plan`: the real plan, with one more job in it.

use super::report::{DryRun, Excluded, Forecast, Space};
use super::submission::Awaited;
use super::{Engine, Submission};
use crate::directive::{Directive, Source};
use crate::model::{NodeSet, Request, Spread};
use crate::placement::{Candidate, PlanInputs, Readiness, Verdict, estimate, explain};

impl Engine {
    pub(super) fn dry_run(&self, caller: u32, nodes: u32, source: &Source) -> DryRun {
        let bare = |verdict, reason| DryRun {
            verdict,
            reason,
            nodes: Vec::new(),
            excluded: Vec::new(),
            space: Vec::new(),
            variables: Vec::new(),
            notices: Vec::new(),
        };
        let directives = match self.settings.rules.as_ref().map(|rules| rules.validate(source)) {
            Ok(Ok(directives)) => directives,
            Ok(Err(refusal)) => return bare(Forecast::Refuse, refusal.to_string()),
            Err(error) => {
                return bare(
                    Forecast::Wait,
                    format!("Warren is waiting for {}", Awaited::Ruleset(error.clone())),
                );
            }
        };
        if directives.is_empty() {
            let nodes = self
                .cluster
                .iter()
                .flat_map(|cluster| cluster.nodes())
                .map(|node| node.name.clone())
                .collect();
            return DryRun {
                nodes,
                ..bare(Forecast::Run, "it has no directives, so Warren leaves it alone".into())
            };
        }
        let (machine, snapshot) = match (self.machine(), &self.snapshot) {
            (Ok(machine), Some(snapshot)) => (machine, snapshot),
            (Ok(_), None) => {
                return bare(Forecast::Wait, "Warren is waiting for the scheduler's list of nodes".into());
            }
            (Err(error), _) => return bare(Forecast::Wait, error.to_string()),
        };
        let needs = estimate(&directives, &machine.abilities.pools);
        let space = needs.iter().map(|need| {
            let per_node = (need.spread == Spread::PerNode).then_some(need.bytes);
            let total_bytes = per_node.map_or(need.bytes, |bytes| bytes * nodes.into());
            Space {
                directive: directives[need.directive].text().into(),
                bytes_per_node: per_node,
                total_bytes,
            }
        });
        let (space, variables) =
            (space.collect(), directives.iter().filter_map(Directive::variable).collect());

        let spec = Submission::draft(caller, source.clone(), Request::nodes(nodes))
            .spec(self.settings.scheduler, directives);
        let new_job = Candidate { needs: Some(needs), ..Candidate::new(spec, Readiness::Eligible) };
        let node_map = &snapshot.node_map;
        let inputs = PlanInputs {
            machine,
            node_map,
            busy: &self.busy,
            policy: &self.settings.policy,
            failures: &|_| None,
        };
        let (verdict, eligible, exclusions) =
            explain(inputs, self.jobs.unsettled().map(|job| &job.candidate), &new_job);
        let (verdict, reason) = match verdict {
            Verdict::Never(reason) => (Forecast::Refuse, reason.to_string()),
            Verdict::Early(reason) | Verdict::Wait(reason) => (Forecast::Wait, reason.to_string()),
            _ => (Forecast::Run, "it would run as soon as the scheduler had nodes for it".into()),
        };
        let names = |nodes: &NodeSet| node_map.cluster.names(nodes).cloned().collect();
        DryRun {
            verdict,
            reason,
            nodes: if verdict == Forecast::Refuse { Vec::new() } else { names(&eligible) },
            excluded: exclusions
                .into_iter()
                .map(|barred| Excluded { nodes: names(&barred.nodes), reason: barred.reason.to_string() })
                .collect(),
            space,
            variables,
            notices: snapshot.notices(&new_job.spec, nodes).iter().map(ToString::to_string).collect(),
        }
    }
}
