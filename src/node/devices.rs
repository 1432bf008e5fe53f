//! Gathers both views of a node's NVMe: the kernel's from sysfs, and each controller's by Identify.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::compare::{Answer, Controller, Disk, Identity, Namespace};
use super::identify;
use crate::model::Bytes;
use crate::model::hostlist::name_order;
use crate::sys::nvme::{AdminQueue, Identify};

/// The NVMe controllers of one machine.
pub struct Devices {
    /// The directory that holds `sys` and `dev`.
    pub root: PathBuf,
    /// The serial numbers and subsystem NQNs of controllers to leave alone.
    pub ignored: Vec<String>,
}

impl Devices {
    /// Changes nothing.
    pub fn list(&self) -> anyhow::Result<Vec<Controller>> {
        let class = self.root.join("sys/class/nvme");
        let names = names_in(&class).with_context(|| format!("cannot list {}", class.display()))?;
        names.into_iter().map(|name| self.controller(&class.join(&name), name)).collect()
    }

    pub fn rescan(&self, controller: &str) -> io::Result<()> {
        AdminQueue::open(&self.device(controller))?.rescan()
    }

    fn device(&self, name: &str) -> PathBuf {
        self.root.join("dev").join(name)
    }

    fn controller(&self, directory: &Path, name: String) -> anyhow::Result<Controller> {
        let [serial, subsystem, state] =
            ["serial", "subsysnqn", "state"].map(|name| attribute(directory, name));
        let (serial, subsystem) = (serial.unwrap_or_default(), subsystem.unwrap_or_default());
        let disks = self.disks(directory);
        let is_ignored = |word: &String| !word.is_empty() && [&serial, &subsystem].contains(&word);
        let answer = match state.as_deref() {
            _ if self.ignored.iter().any(is_ignored) => Answer::NotAsked("it is ignored".into()),
            Some("live") => match ask(&self.device(&name), &disks) {
                Ok(answer) => answer,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!("cannot ask {name} about its namespaces: {error}; run this as root")
                }
                Err(error) => Answer::Failed(error.to_string()),
            },
            // A command would wait for it, and the kernel scans it anyway when it comes back.
            state => Answer::NotAsked(format!("it is {}", state.unwrap_or("gone"))),
        };
        Ok(Controller { name, serial, subsystem, answer, disks })
    }

    /// A disk that is coming or going as it is read is left out. The next listing has it right.
    fn disks(&self, controller: &Path) -> Vec<Disk> {
        let names = names_in(controller).unwrap_or_default();
        let own = names.into_iter().filter(|name| name.starts_with("nvme"));
        own.flat_map(|name| [multipath_device(&name), Some(name)])
            .filter_map(|name| self.disk(name?))
            .collect()
    }

    fn disk(&self, name: String) -> Option<Disk> {
        let directory = self.root.join("sys/block").join(&name);
        let text = |name| attribute(&directory, name);
        let bytes = |name| text(name)?.parse().ok().map(Bytes);
        let identity = Identity {
            nguid: text("nguid").as_deref().and_then(identifier),
            eui: text("eui").as_deref().and_then(identifier),
            // The file named `uuid` gives the NGUID when there is no UUID, and logs a warning.
            uuid: text("wwid").and_then(|wwid| identifier(wwid.strip_prefix("uuid.")?)),
        };
        // sysfs counts in 512 bytes, whatever the block size.
        let shows =
            Namespace { size: bytes("size")? * 512, block: bytes("queue/logical_block_size")?, identity };
        Some(Disk {
            nsid: text("nsid")?.parse().ok()?,
            shows,
            can_be_opened: self.device(&name).exists(),
            name,
        })
    }
}

fn ask(device: &Path, disks: &[Disk]) -> io::Result<Answer> {
    let queue = AdminQueue::open(device)?;
    if !identify::attaches_namespaces(&queue.identify(Identify::Controller)?) {
        return Ok(Answer::NotAsked("it attaches no namespaces".into()));
    }
    let mut attached = BTreeMap::new();
    for nsid in attached_ids(&queue)? {
        let Some(mut namespace) = identify::namespace(&queue.identify(Identify::Namespace(nsid))?) else {
            continue;
        };
        // Some models mishandle this command, so it is sent only when the kernel shows more than we know.
        if disks
            .iter()
            .any(|disk| disk.nsid == nsid && !disk.shows.identity.is_confirmed_by(&namespace.identity))
        {
            match queue.identify(Identify::Identifiers(nsid)) {
                Ok(list) => identify::add_identifiers(&mut namespace.identity, &list),
                // NVMe 1.2 has no such list, and refuses with a status of its own.
                Err(error) if error.raw_os_error().is_none() => {}
                Err(error) => return Err(error),
            }
        }
        attached.insert(nsid, namespace);
    }
    Ok(Answer::Namespaces(attached))
}

fn attached_ids(queue: &AdminQueue) -> io::Result<Vec<u32>> {
    let mut ids = Vec::new();
    loop {
        let last = ids.last().copied().unwrap_or(0);
        let mut page = identify::namespace_ids(&queue.identify(Identify::NamespacesAfter(last))?);
        page.retain(|&nsid| nsid > last);
        ids.extend(&page);
        if page.len() < identify::IDS_IN_A_PAGE {
            return Ok(ids);
        }
    }
}

/// The kernel names a path `nvme<subsystem>c<controller>n<disk>`, and its device `nvme<subsystem>n<disk>`.
fn multipath_device(path: &str) -> Option<String> {
    let (subsystem, rest) = path.split_once('c')?;
    Some(format!("{subsystem}n{}", rest.split_once('n')?.1))
}

/// Reads hexadecimal digits, however they are grouped.
fn identifier(text: &str) -> Option<u128> {
    u128::from_str_radix(&text.replace(['-', ' '], ""), 16).ok().filter(|&value| value != 0)
}

fn attribute(directory: &Path, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(directory.join(name)).ok()?).trim().to_owned())
}

/// In order. A directory that does not exist is empty.
fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort_by(|a, b| name_order(a, b));
    Ok(names)
}
