//! The sandbox's files and environment: what an administrator would have installed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::Context;
use tempfile::TempDir;
use toml::{Table, Value, toml};

use super::options::Options;
use crate::backend::first_look;
use crate::config::{self, BackendKind, Config, MappedRabbit, Mapping};
use crate::model::{Bytes, NodeName, RabbitName, Scheduler, hostlist};

/// With separate hosts, the scheduler's.
pub(super) const MANAGEMENT: &str = "management";

pub(super) fn warn(text: &str) {
    anstream::eprintln!("warren: {text}");
}

pub(super) struct Site {
    root: TempDir,
    pub config: Config,
    pub library: PathBuf,
    /// The whole `--config` file, with the sandbox's `[rabbit]` keys filled in.
    pub settings: Table,
    pub nodes: Vec<NodeName>,
    pub cores: u32,
    /// The words that come before those of every command.
    pub launcher: Vec<OsString>,
    /// `None` removes a variable.
    environment: BTreeMap<OsString, Option<OsString>>,
    _lock: File,
}

impl Site {
    pub fn build(options: &Options) -> anyhow::Result<Self> {
        // Jobs may run as another user, who must be able to read all of this.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let root = tempfile::Builder::new()
            .prefix("warren-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()?;
        let mapping = default_mapping(options);
        fs::write(root.path().join("mapping.json"), serde_json::to_vec_pretty(&mapping)?)?;
        let settings = settings(options, root.path(), &mapping)?;
        let config = Config::from_table(settings["rabbit"].clone())?;
        anyhow::ensure!(
            options.hosts || config.backend != BackendKind::Nodes,
            "the nodes back end needs --hosts"
        );
        config.warnings.iter().for_each(|warning| warn(warning));
        fs::write(root.path().join("warren.toml"), toml::to_string(&settings)?)?;

        let state_dir = config.state_dir.clone();
        let lock = fs::create_dir_all(&state_dir).and_then(|()| File::open(&state_dir));
        let lock = lock.with_context(|| format!("cannot use {}", state_dir.display()))?;
        lock.try_lock().with_context(|| format!("another sandbox is using {}", state_dir.display()))?;

        let library = install(root.path())?;
        let nodes = nodes(config.clone(), mapping);
        let mut site = Self {
            root,
            config,
            library,
            settings,
            nodes,
            cores: options.cores,
            launcher: Vec::new(),
            environment: BTreeMap::new(),
            _lock: lock,
        };
        site.isolate(options.hosts)?;
        Ok(site)
    }

    /// Hides any scheduler that the sandbox is itself running under, and any other Warren.
    fn isolate(&mut self, hosts: bool) -> anyhow::Result<()> {
        let is_inherited = |name: &OsString| {
            [
                "FLUX_URI",
                "FLUX_JOB_",
                "FLUX_KVS_",
                "FLUX_PMI_",
                "PMI_",
                "SLURM_",
                "WARREN_COMMAND",
                "WARREN_CONFIG",
            ]
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        };
        self.environment
            .extend(env::vars_os().map(|(name, _)| name).filter(is_inherited).map(|name| (name, None)));
        let path = env::var_os("PATH").unwrap_or_default();
        self.set("PATH", env::join_paths([self.path("bin")].into_iter().chain(env::split_paths(&path)))?);
        // Separate hosts have these in their usual places.
        if !hosts {
            self.set("WARREN_COMMAND", self.path("bin/warren"));
            self.set("WARREN_CONFIG", self.path("warren.toml"));
        }
        self.set("WARREN_LIBRARY", self.library.clone());
        Ok(())
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// A script is made executable.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<PathBuf> {
        let (path, mode) =
            (self.path(name), if contents.as_ref().starts_with(b"#!") { 0o755 } else { 0o644 });
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&path, contents)?;
        fs::set_permissions(&path, Permissions::from_mode(mode)).map(|()| path)
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.environment.insert(name.into(), Some(value.into()));
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let words = Vec::from_iter(self.launcher.iter().map(OsString::as_os_str).chain([program.as_ref()]));
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        for (name, value) in &self.environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// The standard output of a command that must succeed.
    pub fn output(&self, program: &str, arguments: &[&str]) -> anyhow::Result<String> {
        let output = self
            .command(program)
            .args(arguments)
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        anyhow::ensure!(
            output.status.success(),
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// Leaves the directory in place.
    pub fn keep(self) -> PathBuf {
        self.root.keep()
    }
}

fn default_mapping(Options { rabbits, nodes_per_rabbit, capacity, .. }: &Options) -> Mapping {
    let mut mapping = Mapping::default();
    for number in 0..*rabbits {
        let rabbit = RabbitName::from(format!("rabbit{number}"));
        let nodes: Vec<NodeName> = (0..*nodes_per_rabbit)
            .map(|n| format!("compute{}", number * nodes_per_rabbit + n).into())
            .collect();
        mapping.rabbits.insert(
            rabbit.clone(),
            MappedRabbit {
                capacity: capacity.unwrap_or(Bytes::gib(30 << 10)),
                hostlist: hostlist::encode(&nodes),
            },
        );
        mapping.computes.extend(nodes.into_iter().map(|node| (node, rabbit.clone())));
    }
    mapping
}

fn settings(options: &Options, root: &Path, mapping: &Mapping) -> anyhow::Result<Table> {
    let mut settings = options.config.as_deref().map(config::read_file).transpose()?.unwrap_or_default();
    let given =
        settings.remove("rabbit").and_then(|table| table.try_into::<Table>().ok()).unwrap_or_default();
    let state_dir =
        std::path::absolute(options.dir.clone().unwrap_or_else(|| root.join("state")))?.display().to_string();
    let backend = match (given.contains_key("kubeconfig"), options.hosts) {
        (true, _) => "dws",
        (false, true) => "nodes",
        (false, false) => "local",
    };
    let mut rabbit = toml! {
        backend = backend
        state_dir = state_dir
    };
    if !given.contains_key("restrict_persistent") {
        rabbit.insert("restrict_persistent_creation".into(), false.into());
    }
    if options.hosts && options.scheduler == Scheduler::Slurm {
        rabbit.insert("listen".into(), format!("{MANAGEMENT}:6820").into());
    }
    rabbit.extend(given);
    if rabbit["backend"].as_str() == Some("local") {
        rabbit.entry("mapping").or_insert(root.join("mapping.json").display().to_string().into());
    }
    if rabbit["backend"].as_str() == Some("nodes")
        && let Value::Table(pools) = rabbit.entry("pools").or_insert(Table::new().into())
    {
        add_default_pool(pools, options, mapping);
    }
    settings.insert("rabbit".into(), rabbit.into());
    Ok(settings)
}

/// `disk`, on every node, unless there is another disk pool. Its keys can be set one by one.
fn add_default_pool(pools: &mut Table, options: &Options, mapping: &Mapping) {
    let is_disk = |pool: &Value| pool.get("kind").and_then(Value::as_str) == Some("disk");
    if !pools.contains_key("disk") && pools.values().any(is_disk) {
        return;
    }
    let nodes = hostlist::encode(mapping.computes.keys());
    let mut ours = toml! {
        kind = "disk"
        nodes = nodes
        path = "/var/lib/warren-disk"
    };
    ours.extend(options.capacity.map(|capacity| ("capacity".into(), format!("{}B", capacity.0).into())));
    if let Value::Table(theirs) = pools.entry("disk").or_insert(Table::new().into()) {
        ours.into_iter().for_each(|(key, value)| _ = theirs.entry(key).or_insert(value));
    }
}

fn nodes(config: Config, default: Mapping) -> Vec<NodeName> {
    let listed = (config.backend == BackendKind::Dws).then(|| first_look(config));
    let mapping = match listed {
        Some(Ok(machine)) => Mapping::of(machine.topology.rabbits()),
        Some(Err(_)) | None => default,
    };
    let mut nodes: Vec<_> = mapping.computes.into_keys().collect();
    nodes.sort_by(|a, b| hostlist::name_order(a, b));
    nodes
}

/// Copies the command and the library to where any user can reach them, and gives the library's path.
fn install(root: &Path) -> anyhow::Result<PathBuf> {
    let program = env::current_exe()?;
    let beside = |path: &str| program.with_file_name(path);
    let places = match env::var_os("WARREN_LIBRARY") {
        Some(path) => vec![path.into()],
        None => vec![
            beside("libwarren.so"),
            beside(concat!("../lib/warren/", env!("CARGO_PKG_VERSION"), "/libwarren.so")),
        ],
    };
    let library = places.iter().find(|path| path.exists());
    let library = library
        .with_context(|| format!("there is no {}; build it, or set WARREN_LIBRARY", places[0].display()))?;
    let bin = root.join("bin");
    fs::create_dir(&bin)?;
    for (from, to) in [(&program, bin.join("warren")), (library, root.join("libwarren.so"))] {
        fs::copy(from, &to).and_then(|_| fs::set_permissions(to, Permissions::from_mode(0o755)))?;
    }
    ["flux-getrabbit", "flux-rabbitmapping"]
        .into_iter()
        .try_for_each(|name| symlink("warren", bin.join(name)))?;
    Ok(root.join("libwarren.so"))
}
