//! The configuration, in the forms that the pure modules take.

use std::sync::Arc;

use crate::config::{Config, ConfigError};
use crate::directive::Rules;
use crate::lifecycle::{Limits, Terms};
use crate::model::{Bytes, Scheduler};
use crate::placement::Policy;

#[derive(Clone)]
pub struct Settings {
    pub config: Arc<Config>,
    pub scheduler: Scheduler,
    /// The user that the scheduler runs as. Root and this user are the administrators.
    pub operator: u32,

    /// The error says why the site's ruleset cannot be read yet.
    pub rules: Result<Arc<Rules>, Arc<ConfigError>>,
    pub(super) limits: Limits,
    pub(super) policy: Policy,
}

impl Settings {
    pub fn new(config: Arc<Config>, scheduler: Scheduler, operator: u32) -> Self {
        let limits = Limits {
            trouble: config.tc_timeout.0,
            proposal: config.proposal_timeout.0,
            setup: config.setup_timeout.0,
            pre_run: config.prerun_timeout.0,
            prolog: config.prolog_timeout.0,
            post_run: config.postrun_timeout.0,
            copy: config.copy_timeout.0,
            teardown: config.teardown_timeout.0,
            teardown_after: config.teardown_after.0,
            epilog: config.epilog_timeout.0,
            keep: config.keep_failed_copy_out.0,
            // Slurm frees a job's nodes before its copy-out in any case.
            copy_without_nodes: config.copy_without_nodes && scheduler == Scheduler::Flux,
        };
        let policy = Policy {
            maximums: config.policy.maximums.iter().map(|(&kind, &gib)| (kind, Bytes::gib(gib))).collect(),
            persistent_per_user: config.policy.persistent_per_user.map(Bytes::gib),
            only_creator: config.restrict_persistent_creation.then_some(operator),
            max_lifetime: config.policy.max_lifetime.0,
            stages_ahead: config.copy_without_nodes,
        };
        let rules = config.rules().map(Arc::new).map_err(Arc::new);
        Self { config, scheduler, operator, rules, limits, policy }
    }

    /// Tries once more to read a ruleset that was missing.
    pub fn with_rules_read_again(self) -> Self {
        if self.rules.is_ok() { self } else { Self::new(self.config, self.scheduler, self.operator) }
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { usual: self.config.policy.lifetime.0, grace: self.config.policy.grace.0 }
    }

    pub(super) fn is_administrator(&self, uid: u32) -> bool {
        uid == 0 || uid == self.operator
    }
}
