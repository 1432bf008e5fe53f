//! The `[rabbit.pools]` tables of the nodes back end.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::timeout::Timeout;
use crate::model::{Bytes, NodeName, Pool, PoolName, hostlist};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Table")]
pub struct PoolConfig {
    pub kind: PoolKind,
    /// `None`, which only a CSI pool may have, is every node.
    pub nodes: Option<Vec<NodeName>>,
    /// Of each node's disk, or of a CSI pool in all.
    pub capacity: Option<Bytes>,
    pub is_default: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// With its directory on each node.
    Disk(PathBuf),
    Csi(CsiPool),
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, Deserialize)]
pub struct CsiPool {
    /// `unix://` and the path of the driver's socket.
    pub endpoint: String,
    pub parameters: BTreeMap<String, String>,
    pub secrets_file: Option<PathBuf>,
    /// Where each node stages its volumes and records them, if not in the agent's own directory.
    pub path: Option<PathBuf>,
    /// How long a node that is away keeps its claim on a volume. `None` is for ever.
    pub release_after: Option<Duration>,
}

const RELEASE_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("a {kind} pool needs {example}")]
    Missing { kind: Kind, example: &'static str },
    #[error("{key} is not a key of a {kind} pool; remove it")]
    Foreign { kind: Kind, key: &'static str },
    #[error("{key} must be an absolute path, and {} is not", path.display())]
    Relative { key: &'static str, path: PathBuf },
    #[error(
        "endpoint {0:?} must be unix:// and a socket's absolute path, such as \"unix:///run/csi/cephfs.sock\""
    )]
    Endpoint(String),
    #[error("nodes: {0}")]
    Nodes(#[from] hostlist::HostlistError),
    #[error("backend = \"nodes\" needs a pool; add a table such as [rabbit.pools.nvme]")]
    None,
    #[error(
        "a pool's name is two or more of a-z, 0-9 and -, beginning with a letter, so \"{0}\" will not do"
    )]
    Name(PoolName),
    #[error("{0} is the name of both a pool and a node; rename the pool")]
    NameOfNode(PoolName),
    #[error("{0} and {1} are both the default for the same types of volume; remove `default` from one")]
    TwoDefaults(PoolName, PoolName),
    #[error("{node} is in the disk pools {first} and {second}, and may be in only one")]
    TwoDisks { node: NodeName, first: PoolName, second: PoolName },
}

#[derive(Clone, Copy, Debug, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[display("disk")]
    Disk,
    #[display("csi")]
    Csi,
}

/// A pool as it is written.
#[derive(Deserialize)]
struct Table {
    kind: Kind,
    nodes: Option<String>,
    #[serde(default, deserialize_with = "size")]
    capacity: Option<Bytes>,
    #[serde(default)]
    default: bool,
    path: Option<PathBuf>,
    endpoint: Option<String>,
    parameters: Option<BTreeMap<String, String>>,
    secrets_file: Option<PathBuf>,
    release_after: Option<Timeout>,
}

/// A table's keys, for suggestions.
pub(super) const KEYS: [&str; 9] = [
    "kind",
    "nodes",
    "capacity",
    "default",
    "path",
    "endpoint",
    "parameters",
    "secrets_file",
    "release_after",
];

/// A bare number is refused, since `policy` counts in GiB and the mapping file in bytes.
fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Bytes>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let text = value.as_str().filter(|text| text.trim_end().ends_with(char::is_alphabetic));
    let bytes = text.and_then(|text| parse_size::parse_size(text.trim()).ok()).filter(|bytes| *bytes > 0);
    let wrong = || D::Error::custom(format_args!("{value} is not a size with a unit, such as \"3TiB\""));
    bytes.map(|bytes| Some(Bytes(bytes))).ok_or_else(wrong)
}

impl TryFrom<Table> for PoolConfig {
    type Error = PoolError;

    fn try_from(table: Table) -> Result<Self, PoolError> {
        let Table { kind, nodes, capacity, default, path, endpoint, parameters, secrets_file, release_after } =
            table;
        let missing = |example| PoolError::Missing { kind, example };
        let absolute = |key, path: PathBuf| {
            if path.is_absolute() { Ok(path) } else { Err(PoolError::Relative { key, path }) }
        };
        let foreign = match kind {
            Kind::Disk => vec![
                ("endpoint", endpoint.is_some()),
                ("parameters", parameters.is_some()),
                ("secrets_file", secrets_file.is_some()),
                ("release_after", release_after.is_some()),
            ],
            Kind::Csi => Vec::new(),
        };
        if let Some((key, _)) = foreign.into_iter().find(|(_, is_set)| *is_set) {
            return Err(PoolError::Foreign { kind, key });
        }
        let nodes = nodes.as_deref().map(hostlist::expand).transpose()?;
        let no_nodes = missing("nodes, such as nodes = \"compute[0-63]\"");
        let kind = match (kind, &nodes) {
            (_, Some(nodes)) if nodes.is_empty() => return Err(no_nodes),
            (Kind::Disk, None) => return Err(no_nodes),
            (Kind::Disk, Some(_)) => PoolKind::Disk(absolute(
                "path",
                path.ok_or(missing("a path, such as path = \"/local/warren\""))?,
            )?),
            (Kind::Csi, _) => PoolKind::Csi(CsiPool {
                endpoint: match endpoint
                    .ok_or(missing("an endpoint, such as endpoint = \"unix:///run/csi/cephfs.sock\""))?
                {
                    endpoint if endpoint.starts_with("unix:///") => endpoint,
                    other => return Err(PoolError::Endpoint(other)),
                },
                parameters: parameters.unwrap_or_default(),
                secrets_file: secrets_file.map(|path| absolute("secrets_file", path)).transpose()?,
                path: path.map(|path| absolute("path", path)).transpose()?,
                release_after: release_after.map_or(Some(RELEASE_AFTER), |Timeout(limit)| limit),
            }),
        };
        let nodes = nodes.map(|nodes| nodes.into_iter().map(NodeName::from).collect());
        Ok(Self { kind, nodes, capacity, is_default: default })
    }
}

impl PoolConfig {
    pub fn is_disk(&self) -> bool {
        matches!(self.kind, PoolKind::Disk(_))
    }

    pub fn has(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|member| **member == *node))
    }

    pub(super) fn summary(&self, name: &PoolName) -> Pool {
        Pool {
            name: name.clone(),
            is_sliced: self.is_disk(),
            is_default: self.is_default,
            capacity: self.capacity,
        }
    }
}

/// The rules that concern more than one table.
pub(super) fn check(pools: &BTreeMap<PoolName, PoolConfig>) -> Result<(), PoolError> {
    let (mut disks, mut defaults) = (HashMap::new(), HashMap::new());
    for (name, pool) in pools {
        if !crate::directive::Pattern::Name.matches(name) {
            return Err(PoolError::Name(name.clone()));
        }
        if let Some(other) = pool.is_default.then(|| defaults.insert(pool.is_disk(), name)).flatten() {
            return Err(PoolError::TwoDefaults(other.clone(), name.clone()));
        }
        for node in pool.nodes.iter().flatten().filter(|_| pool.is_disk()) {
            if let Some(first) = disks.insert(&**node, name).filter(|first| *first != name) {
                return Err(PoolError::TwoDisks {
                    node: node.clone(),
                    first: first.clone(),
                    second: name.clone(),
                });
            }
        }
    }
    match pools.keys().find(|name| disks.contains_key(&***name)) {
        Some(name) => Err(PoolError::NameOfNode(name.clone())),
        None if pools.is_empty() => Err(PoolError::None),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    const DISK: &str = "kind = 'disk', nodes = 'n[0-1]', path = '/d'";

    fn config(pools: &str) -> Result<Config, String> {
        let table: toml::Table = format!("backend = 'nodes'\n[pools]\n{pools}").parse().unwrap();
        Config::from_table(toml::Value::Table(table)).map_err(|error| error.to_string())
    }

    #[test]
    fn each_mistake_is_named_with_its_fix() {
        let cases = [
            (String::new(), "rabbit.pools: backend = \"nodes\" needs a pool"),
            ("aa = { kind = 'disk', path = '/d' }".into(), "rabbit.pools.aa: a disk pool needs nodes"),
            ("aa = { kind = 'disk', nodes = 'n0' }".into(), "needs a path"),
            (
                "aa = { kind = 'nvme' }".into(),
                "rabbit.pools.aa.kind: unknown variant `nvme`, expected `disk` or `csi`",
            ),
            ("aa = { kind = 'disk', nodes = 'n0', path = 'd' }".into(), "must be an absolute path"),
            ("aa = { kind = 'csi', endpoint = '/run/s' }".into(), "must be unix://"),
            (format!("aa = {{ {DISK}, endpoint = 'x' }}"), "endpoint is not a key of a disk pool"),
            (format!("aa = {{ {DISK}, capacity = 100 }}"), "100 is not a size with a unit"),
            (format!("aa = {{ {DISK}, capacity = '100' }}"), "is not a size with a unit"),
            (format!("Fast_1 = {{ {DISK} }}"), "\"Fast_1\" will not do"),
            (format!("n0 = {{ {DISK} }}"), "both a pool and a node"),
            (format!("aa = {{ {DISK} }}\nbb = {{ {DISK} }}"), "n0 is in the disk pools aa and bb"),
        ];
        for (pools, message) in cases {
            let error = config(&pools).unwrap_err();
            assert!(error.contains(message), "{pools}: {error}");
        }
    }

    #[test]
    fn a_misspelt_key_of_a_pool_gets_a_suggestion() {
        let warnings = config(&format!("aa = {{ {DISK}, capacty = '1 TiB' }}")).unwrap().warnings;
        assert_eq!(
            warnings,
            ["unknown key rabbit.pools.aa.capacty is ignored; the nearest known key is capacity"]
        );
    }
}
