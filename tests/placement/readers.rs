//! Jobs that only read a volume, jobs that fill one, and those with whom one is shared.

use warren::internals::model::{FsType, Party, Readers, Share};
use warren::internals::placement::CopyStage;

use crate::script::{FILL, READ, USE};
use crate::site::{OWNER, Site};

fn queue(kind: FsType, jobs: &[&str]) -> Site {
    let mut site = Site::new(1, 4, 1000);
    site.volume("data", kind, &[(0, 1)]);
    (1..).zip(jobs).for_each(|(id, directives)| _ = site.submit(id, 1, directives));
    site
}

#[test]
fn readers_run_at_once_and_a_writer_waits_only_for_those_ahead_of_it() {
    let mut site = queue(FsType::Xfs, &[READ, READ, USE, READ]);
    site.start(1, "n0");
    site.start(2, "n0");
    site.expect(3, "wait: … behind job 2");
    site.expect(4, "wait: … behind job 3");
    site.finish(2);
    site.expect(3, "wait: … behind job 1");
    site.finish(1);
    site.expect(3, "go …");
    site.expect(4, "wait: … behind job 3");
}

#[test]
fn later_users_of_a_lustre_volume_wait_until_the_copy_into_it_is_done() {
    let mut site = queue(FsType::Lustre, &[FILL, USE]);
    site.expect(2, "wait: … behind job 1");
    site.start(1, "n0");
    site.job(1).copy_stage = CopyStage::CopyingIn;
    site.expect(2, "wait: … behind job 1");
    site.job(1).copy_stage = CopyStage::CopiedIn;
    site.expect(2, "go …");
}

#[test]
fn nnf_serves_readers_only_on_lustre() {
    for (kind, verdict) in [(FsType::Gfs2, "never: …access=ro…"), (FsType::Lustre, "go …")] {
        let mut site = queue(kind, &[READ]);
        site.machine.abilities.readers = Readers::TrustedOnLustre;
        site.expect(1, verdict);
    }
}

#[test]
fn a_share_gives_no_more_than_it_says_and_never_a_destroy() {
    for (user, directives, verdict) in [
        (OWNER + 1, READ, "go …"),
        (OWNER + 1, USE, "never: …access=ro…"),
        (OWNER + 1, "destroy_persistent name=data", "never: …"),
        (OWNER + 2, READ, "never: …"),
    ] {
        let mut site = queue(FsType::Xfs, &[]);
        let share = Share { with: Party::User(OWNER + 1), read_only: true };
        site.volume("data", FsType::Xfs, &[(0, 1)]).details.shares.insert(share);
        site.submit(1, 1, directives).spec.owner.uid = user;
        site.expect(1, verdict);
    }
}
