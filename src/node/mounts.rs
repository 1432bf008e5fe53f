//! Confirms that the paths promised to a job lead to its storage, and not to the node's own disk.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, bail};

use crate::lifecycle::{NODE_PLACEHOLDER, Variables};

/// Fails, naming the volumes, unless each promised path is a mount point or a block device.
pub fn confirm(variables: &Variables, node: &str) -> anyhow::Result<()> {
    let table = fs::read("/proc/self/mountinfo").context("cannot read the table of mounts")?;
    let table = String::from_utf8_lossy(&table);
    let absent: Vec<_> = promised(variables, node)
        .filter(|(_, path)| !is_storage(Path::new(path), &table))
        .map(|(volume, path)| format!("volume {volume} is not mounted at {path}"))
        .collect();
    if !absent.is_empty() {
        bail!(absent.join("; "));
    }
    Ok(())
}

fn promised<'a>(variables: &'a Variables, node: &'a str) -> impl Iterator<Item = (&'a str, String)> {
    let lists = ["DW_JOBS", "DW_PERSISTENTS"].into_iter().filter_map(|name| variables.get(name));
    let entries = lists.flat_map(|list| list.split(',')).filter_map(|entry| entry.split_once(':'));
    entries.map(move |(volume, path)| (volume, path.replace(NODE_PLACEHOLDER, node)))
}

fn is_storage(path: &Path, table: &str) -> bool {
    let is_device = |path: &Path| path.metadata().is_ok_and(|found| found.file_type().is_block_device());
    // The table is asked first, since a shared file system may refuse root a look at its top directory.
    is_mount_point(path, table)
        || path.canonicalize().is_ok_and(|path| is_mount_point(&path, table) || is_device(&path))
}

/// Comparing device numbers with the parent's would miss a bind mount.
fn is_mount_point(path: &Path, table: &str) -> bool {
    let escape = |text: String, c: char| text.replace(c, &format!("\\{:03o}", u32::from(c)));
    let as_listed = ['\\', ' ', '\t', '\n'].into_iter().fold(path.display().to_string(), escape);
    table.lines().any(|line| line.split(' ').nth(4) == Some(&as_listed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_volume_that_is_only_a_directory_or_not_there_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().display();
        fs::create_dir(directory.path().join("n1")).unwrap();
        std::os::unix::fs::symlink("/proc", directory.path().join("link")).unwrap();
        let variables = Variables::from([
            ("DW_JOBS".into(), format!("good:/proc,bare:{top}/%{{node}},linked:{top}/link")),
            ("DW_PERSISTENTS".into(), format!("lost:{top}/a:b")),
        ]);
        assert_eq!(
            confirm(&variables, "n1").unwrap_err().to_string(),
            format!("volume bare is not mounted at {top}/n1; volume lost is not mounted at {top}/a:b")
        );
    }

    #[test]
    fn a_job_that_only_creates_a_volume_is_promised_nothing() {
        assert!(confirm(&Variables::from([("DW_JOBS".into(), String::new())]), "n1").is_ok());
    }

    #[test]
    fn mount_points_are_matched_whole_and_as_the_kernel_escapes_them() {
        let table = "36 35 98:0 /source /mnt/a\\040b\\134c rw - xfs /dev/sda rw\n";
        let found = ["/mnt/a b\\c", "/mnt/a", "/source"].map(|path| is_mount_point(Path::new(path), table));
        assert_eq!(found, [true, false, false]);
    }
}
