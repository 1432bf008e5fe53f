//! Copies, which run on the nodes.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use warren::internals::lifecycle::{Action, State};

use crate::agents::Agents;
use crate::driver::OWNER;
use crate::{NODES, SCRATCH, runtime};

pub const COPY_OUT: &str = "copy_out source=$DW_JOB_work/ destination=@/out";

#[test]
fn each_node_copies_its_own_slice_as_the_jobs_user() {
    let Some(agents) = Agents::start(NODES) else { return };
    fs::write(agents.path("global/mesh"), "vertices").unwrap();
    let copies = ["copy_in source=@/mesh destination=$DW_JOB_work/", COPY_OUT].map(|it| agents.directive(it));
    let mut runtime = runtime(&agents);
    let progress =
        runtime.run("job", &[SCRATCH, &copies[0], &copies[1]], NODES, State::DataIn).progress.unwrap();
    assert_eq!((progress.bytes, progress.files), (16, 2));
    runtime.enter("job", NODES, State::PreRun);
    runtime.until_ready("job");
    NODES.iter().for_each(|node| drop(agents.in_view(node, &format!("echo ' of {node}' >>mesh")).unwrap()));
    runtime.enter("job", NODES, State::DataOut);
    runtime.until_ready("job");
    for node in NODES {
        let result = agents.path(&format!("global/out/{node}-0/mesh"));
        assert_eq!(fs::read_to_string(&result).unwrap(), format!("vertices of {node}\n"));
        assert_eq!(fs::metadata(result).unwrap().uid(), OWNER.uid);
    }
    runtime.finish("job");
    agents.assert_nothing_is_left();
}

#[test]
fn a_copy_keeps_to_the_users_rights_and_to_the_agents_own_global_roots() {
    let Some(agents) = Agents::start(NODES) else { return };
    fs::write(agents.path("global/secret"), "root's").unwrap();
    fs::set_permissions(agents.path("global/secret"), PermissionsExt::from_mode(0o600)).unwrap();
    let mut runtime = runtime(&agents);
    for (source, words) in
        [("@/secret", "Permission denied"), ("/etc/passwd", "it leads out of global_roots")]
    {
        let copy = agents.directive(&format!("copy_in source={source} destination=$DW_JOB_work/"));
        runtime.create("job", &[SCRATCH, &copy]);
        runtime.enter("job", NODES, State::DataIn);
        let failure = runtime.until_failed("job");
        assert!(failure.starts_with("compute[0-1]: ") && failure.contains(words), "{failure}");
        runtime.finish("job");
    }
    agents.assert_nothing_is_left();
}

#[test]
fn a_failed_copy_out_keeps_the_data_within_its_owners_reach_and_can_be_retried() {
    let Some(agents) = Agents::start(NODES) else { return };
    fs::write(agents.path("global/out"), "in the way").unwrap();
    let mut runtime = runtime(&agents);
    runtime.run("job", &[SCRATCH, &agents.directive(COPY_OUT)], NODES, State::PreRun);
    agents.in_view("compute1", "echo kept >result").unwrap();
    runtime.enter("job", NODES, State::DataOut);
    runtime.until_failed("job");
    let id = agents.images("compute1")[0].file_name().unwrap().to_str().unwrap().to_owned();
    let read = format!("cat /run/warren/volumes/{id}/compute1-0/result");
    assert_eq!(agents.sh("compute1", OWNER.uid, &read).unwrap(), "kept");
    assert!(agents.sh("compute1", OWNER.uid + 1, &read).is_err());

    fs::remove_file(agents.path("global/out")).unwrap();
    runtime.act("job", Action::Retry);
    runtime.until_ready("job");
    assert_eq!(fs::read_to_string(agents.path("global/out/compute1-0/result")).unwrap(), "kept\n");
    runtime.finish("job");
    agents.assert_nothing_is_left();
}
