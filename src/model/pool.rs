//! The pools of the nodes back end, and which of them serves a volume.

use serde::{Deserialize, Serialize};

use super::{Bytes, FsType, PoolName};

/// What is known of a pool without asking any node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub name: PoolName,
    /// Whether it gives each node a slice. If not, it gives all of a job's nodes one file system.
    pub is_sliced: bool,
    pub is_default: bool,
    /// The most that it can hold, if the configuration says.
    pub capacity: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoPool {
    #[error("no pool here serves type={0}{alias}", alias = if .0.is_sliced() { "" } else { " or shared" })]
    OfType(FsType),
    #[error("there is no pool {name:.80} that serves type={kind}")]
    Named { name: String, kind: FsType },
    #[error("several pools serve type={0}, and none is the default")]
    Default(FsType),
}

const LABEL: &str = "pool=";

impl PoolName {
    /// What marks the pool's rabbits, and the needs that only they can meet.
    pub fn label(&self) -> String {
        format!("{LABEL}{self}")
    }

    pub fn among<'a>(labels: impl IntoIterator<Item = &'a String>) -> Option<Self> {
        labels.into_iter().find_map(|label| label.strip_prefix(LABEL)).map(Self::from)
    }
}

impl Pool {
    pub fn serves(&self, kind: FsType) -> bool {
        self.is_sliced == kind.is_sliced()
    }

    /// The pool that `profile` names, or else the default one, or else the only one that can serve.
    pub fn choose<'a>(
        pools: &'a [Self],
        kind: FsType,
        bytes: Bytes,
        profile: Option<&str>,
    ) -> Result<&'a Self, NoPool> {
        let serving = || pools.iter().filter(|pool| pool.serves(kind));
        let first = serving().next().ok_or(NoPool::OfType(kind))?;
        if let Some(name) = profile {
            return serving()
                .find(|pool| *pool.name == *name)
                .ok_or(NoPool::Named { name: name.into(), kind });
        }
        let mut large_enough = serving().filter(|pool| pool.capacity.is_none_or(|most| bytes <= most));
        match (serving().find(|pool| pool.is_default), large_enough.next(), large_enough.next()) {
            (Some(pool), ..) | (None, Some(pool), None) => Ok(pool),
            (None, Some(_), Some(_)) => Err(NoPool::Default(kind)),
            // Placement refuses it, with the sizes.
            (None, None, _) => Ok(serving().max_by_key(|pool| pool.capacity).unwrap_or(first)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_comes_before_the_default_and_that_before_the_only_pool_that_can() {
        let pool = |name: &str, is_sliced, gib| Pool {
            name: name.into(),
            is_sliced,
            is_default: false,
            capacity: Some(Bytes::gib(gib)),
        };
        let mut pools = vec![pool("small", true, 1), pool("large", true, 9)];
        let choose = |pools: &[Pool], kind, gib, profile| {
            Pool::choose(pools, kind, Bytes::gib(gib), profile).map(|pool| pool.name.to_string())
        };
        assert_eq!(choose(&pools, FsType::Xfs, 1, None), Err(NoPool::Default(FsType::Xfs)));
        assert_eq!(choose(&pools, FsType::Xfs, 2, None).unwrap(), "large");
        assert_eq!(choose(&pools, FsType::Lustre, 1, None), Err(NoPool::OfType(FsType::Lustre)));
        pools.push(pool("ceph", false, 9));
        pools[0].is_default = true;
        assert_eq!(choose(&pools, FsType::Raw, 2, None).unwrap(), "small");
        assert_eq!(choose(&pools, FsType::Raw, 2, Some("large")).unwrap(), "large");
        assert_eq!(choose(&pools, FsType::Lustre, 2, None).unwrap(), "ceph");
        assert!(matches!(choose(&pools, FsType::Xfs, 2, Some("ceph")), Err(NoPool::Named { .. })));
    }
}
