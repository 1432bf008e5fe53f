//! Names and numbers that must not be mistaken for one another.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl From<&str> for $name {
            fn from(name: &str) -> Self {
                Self(name.into())
            }
        }

        impl From<String> for $name {
            fn from(name: String) -> Self {
                Self(name.into())
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}

names! {
    /// A compute node.
    NodeName,
    /// A storage node. On the nodes back end, a node's own disk or a CSI pool.
    RabbitName,
    /// A pool of the nodes back end.
    PoolName,
    /// The `name=` of a `jobdw` or of a persistent volume.
    VolumeName,
    /// A job's workflow in the back end.
    WorkflowName
}

/// The scheduler's number for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub u64);

impl JobId {
    /// Neither scheduler gives ids this high.
    const INTERNAL: u64 = 1 << 63;

    /// The id of a job that Warren runs by itself, for `warren destroy`.
    pub fn internal(number: u64) -> Self {
        Self(Self::INTERNAL | number)
    }

    pub fn is_internal(self) -> bool {
        self.0 >= Self::INTERNAL
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Whom a job runs as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Puts the user's primary group in place of [`Self::PRIMARY_GROUP`].
    pub fn or_in(self, primary_group: u32) -> Self {
        if self.gid == Self::PRIMARY_GROUP { Self { gid: primary_group, ..self } } else { self }
    }

    /// Stands for the user's primary group where the scheduler names none. It is no group's number, and the
    /// runtime looks the real one up before a back end sees it.
    pub const PRIMARY_GROUP: u32 = u32::MAX;
}

/// The workload manager that a job belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    Flux,
    Slurm,
}

impl Scheduler {
    /// As a Workflow's `wlmID` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Flux => "flux",
            Self::Slurm => "slurm",
        }
    }

    /// The names that flux-coral2 and HPE's Slurm script use, which site tools look for.
    pub fn workflow(self, job: JobId) -> WorkflowName {
        match self {
            Self::Flux => format!("fluxjob-{job}").into(),
            Self::Slurm => format!("bb{job}").into(),
        }
    }

    /// The job that a [`Self::workflow`] is named for.
    pub fn job_of(workflow: &str) -> Option<JobId> {
        workflow.strip_prefix("fluxjob-").or(workflow.strip_prefix("bb"))?.parse().ok().map(JobId)
    }
}
