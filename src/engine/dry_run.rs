//! `warren plan`: the real plan, with one more job in it.

use super::report::{DryRun, Excluded, Prospect, Space};
use super::{Engine, Submission};
use crate::directive::{Directive, Source};
use crate::model::{NodeSet, Request, Spread};
use crate::placement::{Applicant, Readiness, Verdict, World, estimate, explain};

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
        let directives = match self.setting.rules.as_ref().map(|rules| rules.judge(source)) {
            Ok(Ok(directives)) => directives,
            Ok(Err(refusal)) => return bare(Prospect::Refuse, refusal.to_string()),
            Err(reason) => return bare(Prospect::Wait, format!("Warren is waiting for {reason}")),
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
                ..bare(Prospect::Run, "it has no directives, so Warren leaves it alone".into())
            };
        }
        let (machine, outlook) = match (self.machine(), &self.outlook) {
            (Ok(machine), Some(outlook)) => (machine, outlook),
            (Ok(_), None) => {
                return bare(Prospect::Wait, "Warren is waiting for the scheduler's list of nodes".into());
            }
            (Err(reason), _) => return bare(Prospect::Wait, reason),
        };
        let needs = estimate(&directives);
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

        let ask = Submission::draft(caller, source.clone(), Request::nodes(nodes))
            .ask(self.setting.scheduler, directives);
        let newcomer = Applicant { needs: Some(needs), ..Applicant::new(ask, Readiness::Eligible) };
        let terrain = &outlook.terrain;
        let world =
            World { machine, terrain, busy: &self.busy, policy: &self.setting.policy, failures: &|_| None };
        let (verdict, eligible, exclusions) =
            explain(world, self.roster.unsettled().map(|job| &job.applicant), &newcomer);
        let (verdict, reason) = match verdict {
            Verdict::Never(reason) => (Prospect::Refuse, reason),
            Verdict::Early(reason) | Verdict::Wait(reason) => (Prospect::Wait, reason),
            _ => (Prospect::Run, "it would run as soon as the scheduler had nodes for it".into()),
        };
        let names = |nodes: &NodeSet| terrain.cluster.names(nodes).cloned().collect();
        DryRun {
            verdict,
            reason,
            nodes: if verdict == Prospect::Refuse { Vec::new() } else { names(&eligible) },
            excluded: exclusions
                .into_iter()
                .map(|barred| Excluded { nodes: names(&barred.nodes), reason: barred.reason })
                .collect(),
            space,
            variables,
            notices: outlook.notices(&newcomer.ask, nodes),
        }
    }
}
