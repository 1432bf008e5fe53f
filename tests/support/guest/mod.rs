//! Boots Debian's kernel under QEMU, with emulated NVMe and no network, and runs `init` in it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const LOADER: &str = "ld-linux-x86-64.so.2";

/// The controller that the guest watches loses every event, as a rabbit's sometimes do. The other one
/// stands for the rabbit, and attaches namespaces to the first.
const CONTROLLERS: [&str; 3] = [
    "nvme-subsys,id=drive,nqn=drive",
    "nvme,serial=DRIVE,subsys=drive,aer_max_queued=0",
    "nvme,serial=DRIVE,subsys=drive",
];
/// MiB and block size, from id 1. The kernel cannot use blocks larger than a page.
const NAMESPACES: [(u32, u32); 3] = [(64, 512), (128, 4096), (32, 8192)];

/// One command that `init` recorded.
#[derive(Debug)]
pub struct Step {
    pub status: i32,
    pub output: String,
}

/// `packages` is the directory that `scripts/guest` prints. The steps come back by name.
pub fn boot(packages: &Path) -> BTreeMap<String, Step> {
    let work = tempfile::tempdir().unwrap();
    let [initrd, console, transcript] =
        ["initrd", "console", "transcript"].map(|name| work.path().join(name));
    pack(packages, &work.path().join("root"), &initrd);

    let mut qemu = Command::new("timeout");
    qemu.arg("600").args(from_packages(packages, "usr/bin/qemu-system-x86_64"));
    qemu.env("QEMU_MODULE_DIR", packages.join("usr/lib/x86_64-linux-gnu/qemu"));
    qemu.arg("-L").arg(packages.join("usr/share/qemu")).arg("-L").arg(packages.join("usr/share/seabios"));
    qemu.args("-nodefaults -display none -nic none -accel tcg -m 512 -no-reboot".split(' '));
    qemu.arg("-kernel").arg(packages.join("vmlinuz")).arg("-initrd").arg(&initrd);
    qemu.args(["-append", "console=ttyS0 panic=-1 quiet no_timer_check mitigations=off cryptomgr.notests"]);
    for port in [&console, &transcript] {
        qemu.arg("-serial").arg(format!("file:{}", port.display()));
    }
    qemu.args(CONTROLLERS.iter().flat_map(|device| ["-device", device]));
    for (nsid, (mib, block)) in (1..).zip(NAMESPACES) {
        qemu.arg("-blockdev").arg(format!("null-co,node-name=n{nsid},size={},read-zeroes=on", mib << 20));
        qemu.arg("-device").arg(format!(
            "nvme-ns,drive=n{nsid},nsid={nsid},detached=on,logical_block_size={block},physical_block_size={block}"
        ));
    }
    succeed(&mut qemu);

    let [console, transcript] =
        [console, transcript].map(|port| fs::read_to_string(port).unwrap().replace('\r', ""));
    println!("{transcript}");
    let steps = BTreeMap::from_iter(transcript.split("@@ ").skip(1).map(|section| {
        let (heading, output) = section.split_once('\n').unwrap();
        let (name, status) = heading.rsplit_once(' ').unwrap();
        (name.to_owned(), Step { status: status.parse().unwrap(), output: output.trim().to_owned() })
    }));
    assert!(steps.contains_key("end"), "the guest stopped early:\n{console}");
    steps
}

fn pack(packages: &Path, root: &Path, initrd: &Path) {
    let here = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/support/guest");
    for directory in ["bin", "lib"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    fs::copy(packages.join("bin/busybox"), root.join("bin/busybox")).unwrap();
    fs::copy(here.join("init"), root.join("init")).unwrap();
    fs::copy(here.join("flux"), root.join("bin/flux")).unwrap();
    succeed(Command::new("cp").arg("-r").arg(packages.join("lib/modules")).arg(root.join("lib")));
    carry(&[Path::new("/lib64").join(LOADER), env!("CARGO_BIN_EXE_warren").into()], root);
    carry(&from_packages(packages, "usr/sbin/nvme"), root);
    let mut archive = Command::new(packages.join("bin/busybox"));
    archive.args(["sh", "-c", "find . | cpio -o -H newc -R 0:0"]).current_dir(root);
    succeed(archive.stdout(fs::File::create(initrd).unwrap()));
}

/// The command line that runs an unpacked program with the libraries unpacked beside it.
fn from_packages(packages: &Path, program: &str) -> [PathBuf; 4] {
    let libraries = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"].map(|path| packages.join(path));
    let search = std::env::join_paths(&libraries).unwrap();
    [libraries[0].join(LOADER), "--library-path".into(), search.into(), packages.join(program)]
}

/// Copies a program into the guest with its own loader and libraries, since those of this machine and
/// of the packages need not match. `command` begins with the loader and ends with the program.
fn carry(command: &[PathBuf], root: &Path) {
    let (loader, program) = (&command[0], command.last().unwrap());
    let name = program.file_name().unwrap().to_str().unwrap();
    let home = root.join("opt").join(name);
    fs::create_dir_all(&home).unwrap();
    let listing = succeed(Command::new(loader).arg("--list").args(&command[1..]));
    let libraries =
        listing.lines().filter_map(|line| Some(Path::new(line.split_once(" => ")?.1.rsplit_once(" (")?.0)));
    for file in libraries.chain([loader.as_path(), program.as_path()]) {
        fs::copy(file, home.join(file.file_name().unwrap())).unwrap();
    }
    let launcher = root.join("bin").join(name);
    let script = format!(
        "#!/bin/sh\nexec /opt/{name}/{LOADER} --library-path /opt/{name} /opt/{name}/{name} \"$@\"\n"
    );
    fs::write(&launcher, script).unwrap();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).unwrap();
}

fn succeed(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
