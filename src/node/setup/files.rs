//! Checks of the files that both schedulers need.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};

use super::mistake::Mistake;

/// A site may call Warren's script from its own, so any mention counts, other than in a comment. So does a file that
/// is closed to the caller.
pub(super) fn calls_warren(script: &Path) -> bool {
    let is_code = |line: &&str| !line.starts_with('#') && !line.starts_with("--");
    match fs::read(script) {
        Ok(text) => String::from_utf8_lossy(&text)
            .lines()
            .map(str::trim)
            .filter(is_code)
            .any(|line| line.contains("warren")),
        Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
    }
}

pub(super) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The last part of `pattern` may have one `*`.
pub(super) fn matching(pattern: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    match name(pattern).split_once('*').zip(pattern.parent()) {
        Some(((start, end), directory)) => {
            entries(directory).filter(|it| name(it).starts_with(start) && name(it).ends_with(end)).collect()
        }
        None => vec![pattern.into()],
    }
}

/// Unless one of `scripts` can be run and calls Warren.
pub(super) fn hook(
    scripts: impl IntoIterator<Item = PathBuf>,
    place: String,
    ours: &'static str,
) -> Option<Mistake> {
    let runs =
        |script: PathBuf| script.metadata().is_ok_and(|it| it.mode() & 0o111 != 0) && calls_warren(&script);
    (!scripts.into_iter().any(runs)).then_some(Mistake::Hook { place, ours })
}

/// Unless it calls Warren, and any library that it names is there.
pub(super) fn lua_script(path: PathBuf, ours: &'static str) -> Option<Mistake> {
    if !calls_warren(&path) {
        return Some(Mistake::Script { path, ours });
    }
    let text = fs::read_to_string(&path).ok()?;
    let library = PathBuf::from(text.split('"').find(|word| word.ends_with("/libwarren.so"))?);
    (!library.exists()).then_some(Mistake::Library { script: path, library })
}

pub(super) fn state_dir(path: PathBuf, owner: u32) -> Option<Mistake> {
    let is_wrong = match path.metadata() {
        Ok(found) => found.uid() != owner,
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    let user =
        User::from_uid(Uid::from_raw(owner)).ok().flatten().map_or(owner.to_string(), |user| user.name);
    is_wrong.then_some(Mistake::StateDir { path, user })
}
