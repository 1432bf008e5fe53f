//! Why a job is refused, waits, or cannot have certain nodes.

use std::time::Duration;

use warren::internals::directive::Crossing;
use warren::internals::model::{Bytes, FsType, Health, Moment, VolumeName};
use warren::internals::placement::reason::*;

use crate::Section;

const DAY: Duration = Duration::from_secs(86_400);

fn data() -> VolumeName {
    "data".into()
}

fn job() -> String {
    "7".into()
}

fn unfit(state: &str, reason: &str) -> Health {
    Health::Unfit { state: state.into(), reason: reason.into() }
}

fn list<T, const N: usize>(items: [T; N]) -> Listed<T> {
    items.into_iter().collect()
}

fn slices(shares: [(u32, &str); 2]) -> Listed<Slices> {
    let total = shares.iter().map(|(count, _)| count).sum();
    list([Slices {
        volume: data(),
        total,
        shares: list(shares.map(|(count, place)| SlicesOn(count, place.into()))),
    }])
}

fn excluded(reason: ExclusionReason) -> ExcludedHosts {
    ExcludedHosts { hosts: "n[2-3]".into(), reason }
}

fn beside_nodes(per_rabbit: u64, rabbits: Option<&str>) -> Box<SpaceNeeded> {
    let (per_node, per_rabbit) = (Bytes::gib(4096), Bytes::gib(per_rabbit));
    SpaceNeeded::BesideNodes { per_node, per_rabbit, nodes: 2, rabbits: rabbits.map(String::from) }.into()
}

fn refusals() -> Vec<Refusal> {
    let (asked, most) = (Bytes::gib(2048), Bytes::gib(1024));
    let of_volume = [
        VolumeRefusal::Exists,
        VolumeRefusal::NotCreated("job 7 ended before it ran".into()),
        VolumeRefusal::Destroyed,
        VolumeRefusal::Recreated,
        VolumeRefusal::BeingDestroyed,
        VolumeRefusal::BeingDestroyedBy { job: job() },
        VolumeRefusal::NotOwner { owner: 1001, destroy: false },
        VolumeRefusal::NotOwner { owner: 1001, destroy: true },
        VolumeRefusal::RawCopy,
        VolumeRefusal::ReadOnly,
        VolumeRefusal::RawReader,
        VolumeRefusal::NoNodeIndex,
        VolumeRefusal::ImpossibleCopy,
    ];
    let in_pool = SpaceNeeded::InPool { bytes: asked, pool: "ceph".into() }.into();
    let obstacles = [
        Obstacle::VolumeOnUnknownRabbit { volume: data(), rabbit: "n9".into() },
        Obstacle::RequiresExcluded(excluded(ExclusionReason::NotInPool("nvme".into()))),
        Obstacle::TooFewWithFeature { asked: 3, most: 2 },
        Obstacle::NoPlace(NodesNeeded::Nodes(4)),
        Obstacle::TooFewSlices { asked: 3, most: 2, slices: slices([(1, "n0"), (1, "n1")]) },
        Obstacle::TooLargeForPool {
            needed: beside_nodes(0, None),
            pool: "nvme".into(),
            largest: most,
            per_node: true,
        },
        Obstacle::TooLargeForPool { needed: in_pool, pool: "ceph".into(), largest: most, per_node: false },
    ];
    let others = [
        Refusal::OtherUser { only: 1000, uid: 1001 },
        Refusal::NoContainers,
        Refusal::CreationRestricted,
        Refusal::OverLifetime { asked: 90 * DAY, most: 30 * DAY },
        Refusal::Expired(data()),
        Refusal::OverMaximum { asked, kind: FsType::Xfs, nodes: 2, most },
        Refusal::OverQuota { held: Bytes::gib(512), asked, most },
        Refusal::AlreadyCreating { volume: data(), job: job() },
        Refusal::CreatorMayDepend { volume: data(), job: job() },
        Refusal::UnknownVolume(data()),
        Refusal::MisspelledVolume { volume: "dtaa".into(), similar: data() },
    ];
    let of_volume = of_volume.map(|why| Refusal::Volume(data(), why));
    others.into_iter().chain(of_volume).chain(obstacles.map(Refusal::from)).collect()
}

fn waits() -> Vec<Wait> {
    let for_volume = [
        VolumeWait::Degraded,
        VolumeWait::NoSlices,
        VolumeWait::Destroying { job: job() },
        VolumeWait::DestroyFirst { job: job() },
        VolumeWait::Kept { job: job() },
        VolumeWait::Stuck { job: job() },
        VolumeWait::Behind { job: job() },
    ];
    let too_few = |needed, usable| Obstacle::TooFewNodes {
        needed,
        usable,
        causes: list([excluded(ExclusionReason::Down)]),
    };
    let obstacles = [
        Obstacle::VolumeOnUnfitRabbit {
            volume: data(),
            rabbit: "n0".into(),
            health: unfit("disabled", "new disk"),
        },
        too_few(NodesNeeded::Nodes(4), 2),
        too_few(NodesNeeded::Slots { count: 8, cores: 2 }, 2),
        too_few(NodesNeeded::OnRabbit { nodes: 1, rabbit: "n2".into(), volumes: list([data()]) }, 0),
        Obstacle::NoSpace(beside_nodes(0, Some("n[0-1]"))),
    ];
    let users = [VolumeUser::Job(job()), VolumeUser::Held("8".into()), VolumeUser::Unsatisfiable("9".into())];
    let others = [
        Wait::Staging,
        Wait::Creator { volume: data(), job: job() },
        Wait::InDoubt { volume: data(), job: job() },
        Wait::Users(data(), list(users)),
    ];
    let for_volume = for_volume.map(|why| Wait::Volume(data(), why));
    others.into_iter().chain(for_volume).chain(obstacles.map(Wait::Obstacle)).collect()
}

fn misplaced<const N: usize>(obstacles: [Obstacle; N]) -> [Misplacement; N] {
    obstacles.map(|obstacle| Misplacement { hosts: "n[2-3]".into(), obstacle })
}

fn with_rabbits() -> Vec<String> {
    let (rabbit, shares) = (|| "rabbit0".into(), || slices([(2, "rabbit0"), (1, "rabbit1")]));
    let (exclusive, label) = (Some("mgt".into()), Some("tier=fast".into()));
    let targets =
        SpaceNeeded::Lustre { bytes: Bytes::gib(64), target: "ost".into(), count: Some(2), exclusive, label };
    let never = [
        Obstacle::ChassisMismatch { nodes: 2, slices: shares() },
        Obstacle::RequiresOverShare { required: 3, most: 2, rabbit: rabbit(), slices: shares() },
        Obstacle::TooFewNodes {
            needed: NodesNeeded::Chassis { count: 3, nodes: 2 },
            usable: 4,
            causes: list([]),
        },
        Obstacle::TooLarge {
            needed: beside_nodes(8, None),
            total: Bytes::gib(4096),
            largest: Bytes::gib(2048),
        },
    ];
    let waits = [
        Wait::Obstacle(Obstacle::NoSpace(targets.into())),
        Wait::Obstacle(Obstacle::NoSpace(
            SpaceNeeded::OnRabbit { count: 2, bytes: Bytes::gib(64), kind: "xfs".into(), rabbit: rabbit() }
                .into(),
        )),
        Wait::Volume(data(), VolumeWait::CreatedOutside),
        Wait::Volume(data(), VolumeWait::UsedOutside { workflow: "backup".into() }),
        Wait::Users(data(), list([VolumeUser::Workflow("backup".into())])),
    ];
    let granted = misplaced([
        Obstacle::NodeOnUnfitRabbit { node: "n2".into(), rabbit: rabbit(), health: unfit("offline", "") },
        Obstacle::NoLink { node: "n2".into(), rabbit: rabbit() },
        Obstacle::GrantedOverShare { most: 1, rabbit: "rabbit1".into(), slices: shares() },
    ]);
    let reasons = [
        ExclusionReason::NoRabbit,
        ExclusionReason::UnknownNode,
        ExclusionReason::NoLabel("tier=fast".into()),
        ExclusionReason::NoLink,
    ];
    [
        &never.map(|it| it.to_string())[..],
        &[VolumeRefusal::XfsInContainer, VolumeRefusal::SlicedReader]
            .map(|why| Refusal::Volume(data(), why).to_string()),
        &waits.map(|it| it.to_string()),
        &granted.map(|it| it.to_string()),
        &reasons.map(|it| excluded(it).to_string()),
        &[Notice::CopiesEverySlice { volume: data(), slices: 3 }.to_string()],
    ]
    .concat()
}

pub fn sections() -> Vec<Section> {
    let granted = misplaced([
        Obstacle::NodeOnUnfitRabbit {
            node: "n2".into(),
            rabbit: "n2".into(),
            health: unfit("unreachable", ""),
        },
        Obstacle::NoRabbit { hosts: "n3".into() },
        Obstacle::SeveralPlaces,
        Obstacle::Excluded(excluded(ExclusionReason::OutOfReach(data()))),
    ]);
    let reasons = [
        ExclusionReason::Closed,
        ExclusionReason::Constraints,
        ExclusionReason::UnfitClient("ceph".into(), unfit("unreachable", "its agent does not answer")),
        ExclusionReason::NoSlice(list([data()])),
        ExclusionReason::UnfitRabbit("n2".into(), unfit("disabled", "new disk")),
        ExclusionReason::Drained,
        ExclusionReason::NotPicked,
    ];
    let directive = "#DW copy_in source=$DW_PERSISTENT_data destination=$DW_JOB_work".into();
    let notices = [
        Notice::PartialView { volume: data(), nodes: 1, slices: 2 },
        Notice::Damaged(data()),
        Notice::PathsDiffer,
        Notice::TrustedReader(data()),
        Notice::Expiring { volume: data(), at: Moment(1_800_000_000_000) },
        Notice::Expired(data()),
        Notice::UnfinishedCopy { volume: data(), job: job() },
        Notice::Crossing { crossing: Crossing::SliceToSlice, directive },
    ];
    vec![
        Section::new("A job can never run", refusals()),
        Section::new("A job waits", waits()),
        Section::new("A job is given the wrong nodes", granted),
        Section::new("`warren plan` rules nodes out", reasons.map(excluded)),
        Section::new("A job runs, with a notice", notices),
        Section::new("Placement", with_rabbits()).with_rabbits(),
    ]
}
