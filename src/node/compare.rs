//! What a controller reports against what the kernel shows. Pure.
//!
//! Device names say nothing (namespace 2 can be `nvme1n1` on `nvme0`), so the two sides are matched by
//! controller and namespace id. Nor does a size of 0 find a stale device: it keeps its old size.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::model::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub nguid: Option<u128>,
    pub eui: Option<u128>,
    pub uuid: Option<u128>,
}

impl Identity {
    /// One way only, because the kernel hides the identifiers of models known to make them up.
    pub fn is_confirmed_by(&self, reported: &Self) -> bool {
        [(self.nguid, reported.nguid), (self.eui, reported.eui), (self.uuid, reported.uuid)]
            .iter()
            .all(|(shown, reported)| shown.is_none() || shown == reported)
    }
}

/// A namespace as either side describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub size: Bytes,
    pub block: Bytes,
    pub identity: Identity,
}

/// One of the kernel's block devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub name: String,
    pub nsid: u32,
    pub shows: Namespace,
    /// False for the hidden paths of native multipath.
    pub can_be_opened: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The attached namespaces, by id.
    Namespaces(BTreeMap<u32, Namespace>),
    /// Why there is nothing to compare. This is not a fault.
    NotAsked(String),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    pub name: String,
    pub serial: String,
    /// The subsystem's NQN, which is how NNF knows a drive.
    pub subsystem: String,
    pub answer: Answer,
    /// With native multipath, both this controller's paths and the devices that they lead to.
    pub disks: Vec<Disk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    /// Attached, with no device.
    Missing,
    /// A device whose namespace has been detached. `nvme list` shows it with zero bytes.
    Stale,
    /// A device of an earlier namespace with the same id. One rescan removes it; the next adds the new one.
    Reused,
    /// The size or the block size differs.
    Resized,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The two sides of one namespace id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair<'a> {
    pub nsid: u32,
    pub reported: Option<&'a Namespace>,
    /// The device at fault, or else the one that programs open.
    pub disk: Option<&'a Disk>,
    pub fault: Option<Fault>,
}

/// A difference, in words that name the controller and the namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub controller: String,
    pub text: String,
}

impl Controller {
    /// Every namespace id that either side knows, in order.
    pub fn compare(&self) -> Vec<Pair<'_>> {
        let Answer::Namespaces(attached) = &self.answer else { return Vec::new() };
        let ids: BTreeSet<u32> =
            attached.keys().copied().chain(self.disks.iter().map(|disk| disk.nsid)).collect();
        ids.into_iter().map(|nsid| self.pair(nsid, attached.get(&nsid))).collect()
    }

    fn pair<'a>(&'a self, nsid: u32, reported: Option<&'a Namespace>) -> Pair<'a> {
        let compared =
            self.disks.iter().filter(|disk| disk.nsid == nsid).map(|disk| (disk, fault_of(disk, reported)));
        let telling = compared
            .filter(|(disk, fault)| fault.is_some() || disk.can_be_opened)
            .max_by_key(|(disk, fault)| (fault.is_some(), disk.can_be_opened));
        match telling {
            Some((disk, fault)) => Pair { nsid, reported, disk: Some(disk), fault },
            None => Pair { nsid, reported, disk: None, fault: Some(Fault::Missing) },
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let problem = |text: String| Problem {
            controller: self.name.clone(),
            text: format!("{} {text} ({})", self.name, self.subsystem),
        };
        match &self.answer {
            Answer::Failed(cause) => vec![problem(format!("does not answer Identify: {cause}"))],
            _ => self.compare().iter().filter_map(Pair::describe).map(problem).collect(),
        }
    }
}

fn fault_of(disk: &Disk, reported: Option<&Namespace>) -> Option<Fault> {
    let Some(reported) = reported else { return Some(Fault::Stale) };
    if !disk.shows.identity.is_confirmed_by(&reported.identity) {
        return Some(Fault::Reused);
    }
    ((disk.shows.size, disk.shows.block) != (reported.size, reported.block)).then_some(Fault::Resized)
}

impl Pair<'_> {
    fn describe(&self) -> Option<String> {
        let device = self.disk.map_or("", |disk| &disk.name);
        let what = match self.fault? {
            Fault::Missing => "is attached but has no device".into(),
            Fault::Stale => format!("is detached but {device} remains"),
            Fault::Reused => format!("is new but {device} is still the old one"),
            Fault::Resized => format!("has {} but {device} shows {}", self.reported?, self.disk?.shows),
        };
        Some(format!("namespace {} {what}", self.nsid))
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {} blocks", self.size, self.block)
    }
}

#[cfg(test)]
mod tests {
    use super::Fault::*;
    use super::*;

    const NAMELESS: Namespace = Namespace {
        size: Bytes::gib(1),
        block: Bytes(4096),
        identity: Identity { nguid: None, eui: None, uuid: None },
    };
    const OLD: Namespace = known_as(Identity { nguid: Some(1), ..NAMELESS.identity });
    const NEW: Namespace = known_as(Identity { nguid: Some(2), ..NAMELESS.identity });
    const EMPTY: Namespace = Namespace { size: Bytes::ZERO, ..OLD };

    const fn known_as(identity: Identity) -> Namespace {
        Namespace { identity, ..NAMELESS }
    }

    fn device(nsid: u32, shows: Namespace) -> Disk {
        Disk { name: "nvme1n7".into(), nsid, shows, can_be_opened: true }
    }

    fn path(nsid: u32, shows: Namespace) -> Disk {
        Disk { name: "nvme1c0n7".into(), nsid, shows, can_be_opened: false }
    }

    fn controller(attached: &[(u32, Namespace)], disks: &[Disk]) -> Controller {
        Controller {
            name: "nvme0".into(),
            serial: "S1".into(),
            subsystem: "nqn.drive".into(),
            answer: Answer::Namespaces(attached.iter().copied().collect()),
            disks: disks.to_vec(),
        }
    }

    #[test]
    fn each_difference_is_found_and_nothing_else() {
        type Case<'a> = (&'a str, &'a [(u32, Namespace)], &'a [Disk], &'a [(u32, Fault)]);
        let uuid = |uuid| known_as(Identity { uuid: Some(uuid), ..NAMELESS.identity });
        let eui = |eui| known_as(Identity { eui: Some(eui), ..NAMELESS.identity });
        let cases: &[Case] = &[
            ("nothing attached", &[], &[], &[]),
            ("healthy", &[(1, OLD), (2, NEW)], &[device(2, NEW), device(1, OLD)], &[]),
            ("healthy multipath", &[(1, OLD)], &[path(1, OLD), device(1, OLD)], &[]),
            ("identifiers that the kernel hides", &[(1, OLD)], &[device(1, NAMELESS)], &[]),
            ("missing", &[(1, OLD), (2, NEW)], &[device(1, OLD)], &[(2, Missing)]),
            ("a path that leads to no device", &[(1, OLD)], &[path(1, OLD)], &[(1, Missing)]),
            ("stale, with its old size", &[], &[device(1, OLD)], &[(1, Stale)]),
            ("a stale path alone", &[], &[path(1, OLD)], &[(1, Stale)]),
            ("the zero-byte row", &[(2, NEW)], &[device(1, OLD)], &[(1, Stale), (2, Missing)]),
            ("another NGUID, same size", &[(1, NEW)], &[device(1, OLD)], &[(1, Reused)]),
            ("another UUID", &[(1, uuid(2))], &[device(1, uuid(1))], &[(1, Reused)]),
            ("another EUI", &[(1, eui(2))], &[device(1, eui(1))], &[(1, Reused)]),
            ("an identifier that has gone", &[(1, NAMELESS)], &[device(1, OLD)], &[(1, Reused)]),
            ("reused and resized", &[(1, NEW)], &[device(1, EMPTY)], &[(1, Reused)]),
            ("size 0", &[(1, OLD)], &[device(1, EMPTY)], &[(1, Resized)]),
            ("size 0 on the path only", &[(1, OLD)], &[path(1, EMPTY), device(1, OLD)], &[(1, Resized)]),
            ("size 0 on the device only", &[(1, OLD)], &[path(1, OLD), device(1, EMPTY)], &[(1, Resized)]),
            (
                "reformatted",
                &[(1, Namespace { block: Bytes(512), ..OLD })],
                &[device(1, OLD)],
                &[(1, Resized)],
            ),
            ("old beside new", &[(1, NEW)], &[device(1, OLD), device(1, NEW)], &[(1, Reused)]),
        ];
        for (name, attached, disks, expected) in cases {
            let controller = controller(attached, disks);
            let found: Vec<_> =
                controller.compare().iter().filter_map(|pair| Some((pair.nsid, pair.fault?))).collect();
            assert_eq!(found, *expected, "{name}");
            assert_eq!(controller.problems().len(), expected.len(), "{name}");
        }
    }

    #[test]
    fn problems_name_the_controller_the_namespace_and_the_device_that_people_see() {
        let disks = [device(1, OLD), path(1, OLD), device(3, OLD), device(4, EMPTY)];
        let problems = controller(&[(2, NEW), (3, NEW), (4, OLD)], &disks).problems();
        assert_eq!(
            Vec::from_iter(problems.iter().map(|problem| problem.text.as_str())),
            [
                "nvme0 namespace 1 is detached but nvme1n7 remains (nqn.drive)",
                "nvme0 namespace 2 is attached but has no device (nqn.drive)",
                "nvme0 namespace 3 is new but nvme1n7 is still the old one (nqn.drive)",
                "nvme0 namespace 4 has 1GiB in 4KiB blocks but nvme1n7 shows 0B in 4KiB blocks (nqn.drive)",
            ]
        );
    }

    #[test]
    fn silence_is_a_problem_only_from_a_controller_that_was_asked() {
        let problems = |answer| Controller { answer, ..controller(&[], &[device(1, OLD)]) }.problems();
        assert_eq!(problems(Answer::NotAsked("it is resetting".into())), []);
        assert_eq!(
            problems(Answer::Failed("timed out".into()))[0].text,
            "nvme0 does not answer Identify: timed out (nqn.drive)"
        );
    }
}
