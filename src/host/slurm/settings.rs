//! The configuration for a process that starts afresh each time, and yet must ride out a bad edit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Config, ConfigError, DEFAULT_PATH};
use crate::engine::Settings;
use crate::host::operator;
use crate::model::Scheduler;

/// SlurmUser cannot write in `/etc`, and `state_dir` is in the file that cannot be read.
fn last_good_path(path: &Path) -> PathBuf {
    if path == Path::new(DEFAULT_PATH) {
        "/var/lib/warren/warren.toml.good".into()
    } else {
        path.with_added_extension("good")
    }
}

fn settings(path: &Path) -> Result<Settings, ConfigError> {
    Ok(Settings::new(Arc::new(Config::load(path)?), Scheduler::Slurm, operator()))
}

/// The file's settings or, if it has been spoilt, the last good ones with a warning that says so.
/// The error is what Warren is waiting for.
pub(super) fn load() -> Result<Settings, String> {
    load_from(&Config::path())
}

pub(super) fn load_from(path: &Path) -> Result<Settings, String> {
    let current = settings(path);
    let fault = match &current {
        Ok(Settings { rules: Err(reason), .. }) => reason.clone(),
        Ok(_) | Err(ConfigError::Unreadable { .. }) => String::new(),
        Err(error) => error.to_string(),
    };
    match Some(&fault).filter(|fault| !fault.is_empty()).and_then(|_| settings(&last_good_path(path)).ok()) {
        Some(mut last_good) if last_good.rules.is_ok() => {
            let warning = format!("the last good configuration is in force, because of {fault}");
            Arc::make_mut(&mut last_good.config).warnings.push(warning);
            Ok(last_good)
        }
        _ => current.map_err(|error| format!("its configuration: {error}")),
    }
}

/// Keeps a copy of the file if it is good.
pub(super) fn remember(path: &Path) -> std::io::Result<()> {
    let (text, copy) = (std::fs::read(path)?, last_good_path(path));
    if std::fs::read(&copy).is_ok_and(|kept| kept == text) {
        return Ok(());
    }
    let draft = copy.with_added_extension(std::process::id().to_string());
    std::fs::write(&draft, text)?;
    if settings(&draft).is_ok_and(|settings| settings.rules.is_ok()) {
        std::fs::rename(draft, copy)
    } else {
        std::fs::remove_file(draft)
    }
}
