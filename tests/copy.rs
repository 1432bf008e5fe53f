//! The copier by itself: where things land, what they keep, and what a copy stays within.

#![allow(clippy::unwrap_used)]

use std::process::Command;

use tempfile::TempDir;
use warren::internals::copy::{self, End, Meter, Task};
use warren::internals::model::Owner;

struct Scratch(TempDir);

impl Scratch {
    fn with(script: &str) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        scratch.sh(script);
        scratch
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(&self.0)
            .env("LC_ALL", "C")
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    fn path(&self, path: &str) -> String {
        format!("{}/{path}", self.0.path().display())
    }

    fn copy(&self, source: &str, destination: &str) -> Result<u64, String> {
        let copied = copy::once(&self.path(source), &[&self.path(destination)]);
        copied.map(|progress| progress.files).map_err(|failure| failure.to_string())
    }

    /// A path in the directory `volume`.
    fn inside(&self, path: &str) -> End {
        let root =
            copy::Root { path: self.path("volume").into(), owner: Owner { uid: 0, gid: 0 }, entrance: None };
        End::Volume { root, path: path.into() }
    }

    /// A path that must stay in the directory `global`.
    fn global(&self, path: &str) -> End {
        End::Global { path: self.path(path), roots: Some(vec![self.path("global").into()]) }
    }
}

fn run(source: End, destination: End, subdirectory: Option<&str>) -> Result<(), String> {
    let task = Task {
        source,
        destination,
        subdirectory: subdirectory.map(String::from),
        flush: false,
        may_be_missing: false,
    };
    copy::run(&[task], &Meter::default()).map_err(|failure| failure.to_string())
}

#[test]
fn copies_land_where_nnfs_do() {
    for (source, destination, slice, landed) in [
        ("", "global/new", None, "new/dir/file"),
        ("/", "global/new", None, "new/dir/file"),
        ("/dir", "global/new/deeper", None, "new/deeper/dir/file"),
        ("/dir/", "global/new", None, "new/file"),
        ("/dir/.", "global/old", None, "old/file"),
        ("/dir/file", "global/old", None, "old/file"),
        ("/dir/file", "global/new/", None, "new/file"),
        ("/dir/file", "global/new/name", None, "new/name"),
        ("", "global/new", Some("r-0"), "new/r-0/dir/file"),
        ("/dir", "global/old", Some("r-0"), "old/r-0/dir/file"),
        ("/dir/file", "global/old", Some("r-0"), "old/r-0/file"),
        ("/dir/file", "global/new/name", Some("r-0"), "new/r-0/name"),
    ] {
        let scratch = Scratch::with("mkdir -p volume/dir global/old; touch volume/dir/file");
        run(scratch.inside(source), scratch.global(destination), slice).unwrap();
        assert_eq!(scratch.sh("find global -type f -printf %P"), landed, "{source} to {destination}");
    }
}

#[test]
fn a_source_with_several_destinations_is_read_once() {
    let scratch = Scratch::with(
        "mkdir -p from/tree/in; cd from/tree; seq 500000 >in/file; ln in/file twin; ln -s in link; truncate -s 9M sparse",
    );
    let destinations = ["a", "b", "c"].map(|name| scratch.path(name));
    // The copy's own process, since the other tests read too.
    if let Ok(source) = std::env::var("WARREN_TEST_SOURCE") {
        let bytes_read = || {
            std::fs::read_to_string("/proc/self/io")
                .unwrap()
                .split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        let before = bytes_read();
        let copied = copy::once(&source, &destinations.each_ref().map(String::as_str)).unwrap();
        assert_eq!(copied.files, 3 * 4);
        assert!(bytes_read() - before < copied.bytes / 2, "{} of {}", bytes_read() - before, copied.bytes);
        for name in ["a", "b", "c"] {
            scratch.sh(&format!(
                "diff -r --no-dereference from {name}; test {name}/tree/twin -ef {name}/tree/in/file"
            ));
        }
        return assert_eq!(scratch.sh("stat -c %h a/tree/twin"), "2");
    }
    let mut alone = Command::new(std::env::current_exe().unwrap());
    let alone = alone
        .arg("several_destinations")
        .env("WARREN_TEST_SOURCE", scratch.path("from/tree"))
        .output()
        .unwrap();
    assert!(alone.status.success(), "{}", String::from_utf8_lossy(&alone.stdout));
}

#[test]
fn a_copy_keeps_modes_times_links_and_pipes_and_can_be_repeated() {
    let scratch = Scratch::with(
        r#"mkdir -p from/tree/shut from/tree/many; cd from/tree
        seq 200000 > shut/file; ln shut/file twin; ln -s /no/where link; mkfifo pipe; echo odd > "$(printf 'a\377 b')"
        (cd many; seq 1000 | xargs touch); chmod 4751 twin; chmod 555 shut
        find . -exec touch -h -d '2001-02-03 04:05:06.789' {} +"#,
    );
    let describe = |top| scratch.sh(&format!(r"find {top}/tree -printf '%P %y %m %T@ %n %l\n' | sort"));
    for _ in 0..2 {
        assert_eq!(scratch.copy("from/tree", "to"), Ok(1005));
        assert_eq!(describe("to"), describe("from"));
        scratch.sh("diff -r --no-dereference -x pipe from to");
    }
    scratch.sh("chmod -R u+w .");
}

#[test]
fn holes_stay_holes() {
    let scratch = Scratch::with("truncate -s 9M file; seq 200000 >> file; truncate -s 40M file");
    scratch.copy("file", "copy").unwrap();
    assert!(scratch.sh("cmp file copy; du -k copy | cut -f1").parse::<u32>().unwrap() < 4096);
}

#[test]
fn a_file_that_several_threads_share_arrives_whole_with_its_holes() {
    let scratch = Scratch::with(
        "head -c 34000001 /dev/urandom >dense; cp dense holed; truncate -s 200M holed; cat dense >>holed",
    );
    for name in ["dense", "holed"] {
        scratch.copy(name, "to/").unwrap();
        scratch.sh(&format!("cmp {name} to/{name}; test $(du -m to/{name} | cut -f1) -lt 70"));
    }
}

#[test]
fn no_path_leads_out_of_a_volume() {
    let scratch = Scratch::with(
        "mkdir volume global; touch global/file; ln -s ../global volume/up; ln -s $PWD/global volume/abs",
    );
    for path in ["/up/file", "/abs/file", "/../global/file"] {
        let read = run(scratch.inside(path), scratch.global("global/copy"), None);
        assert!(read.unwrap_err().ends_with("it leads out of the volume"), "{path}");
        let written = run(scratch.global("global/file"), scratch.inside(&format!("{path}2")), None);
        assert!(written.unwrap_err().ends_with("it leads out of the volume"), "{path}");
    }
    assert_eq!(scratch.sh("ls global"), "file");
}

#[test]
fn links_are_followed_within_global_roots_and_not_out_of_them() {
    let scratch = Scratch::with(
        "mkdir -p volume global/real globalish; touch volume/file
        ln -s $PWD/global/real global/within; ln -s ../globalish global/out; ln -s ../globalish/new global/dangling",
    );
    run(scratch.inside(""), scratch.global("global/within"), None).unwrap();
    for path in
        ["globalish", "global/out", "global/../globalish", "global/new/../../globalish", "global/dangling"]
    {
        let refusal = run(scratch.inside(""), scratch.global(path), None).unwrap_err();
        assert!(refusal.ends_with("it leads out of global_roots"), "{refusal}");
    }
    assert_eq!(scratch.sh("find global globalish -type f"), "global/real/file");
}

#[test]
fn nothing_is_written_through_a_link_in_the_destination() {
    let scratch = Scratch::with(
        "mkdir -p from/dir to other; echo new | tee from/file from/dir/file; echo old > other/file
        ln -s ../other/file to/file; ln -s ../other to/dir",
    );
    assert!(scratch.copy("from/", "to").unwrap_err().contains("to/dir"));
    assert_eq!(scratch.sh("cat other/file to/file"), "old\nnew");
}

#[test]
fn a_copy_onto_or_into_its_own_source_is_refused() {
    let scratch = Scratch::with("mkdir dir; echo data > dir/file");
    assert!(scratch.copy("dir/file", "dir").unwrap_err().ends_with("it is the source itself"));
    assert!(scratch.copy("dir", "dir/inner").unwrap_err().ends_with("the destination is inside the source"));
    assert_eq!(scratch.sh("cat dir/file"), "data");
}

#[test]
fn a_special_file_is_neither_read_nor_replaced() {
    let scratch = Scratch::with("mkfifo pipe; touch file");
    assert!(scratch.copy("pipe", "copy").unwrap_err().ends_with("neither a file nor a directory"));
    assert!(scratch.copy("file", "pipe").unwrap_err().ends_with("a special file has that name"));
}

#[test]
fn the_rest_is_copied_when_some_files_fail() {
    let scratch = Scratch::with("mkdir -p from to/a to/b; touch from/a from/b from/c");
    assert!(scratch.copy("from/", "to").unwrap_err().ends_with("(and 1 more error)"));
    scratch.sh("test -f to/c");
}

#[test]
fn a_tree_deeper_than_any_path_is_copied_up_to_a_limit() {
    let scratch =
        Scratch::with("mkdir -p $(printf 'deep/%.0s' $(seq 1500)) $(printf 'over/%.0s' $(seq 2001))");
    scratch.copy("deep", "to").unwrap();
    assert_eq!(scratch.sh("find to/deep -printf . | wc -c"), "1500");
    assert!(scratch.copy("over", "to").unwrap_err().ends_with("nested more than 2000 deep"));
    scratch.sh("rm -r deep over to");
}
