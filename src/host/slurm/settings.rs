//! The configuration file, which every process reads for itself, and which must ride out a bad edit.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::{Config, ConfigError, DEFAULT_PATH};
use crate::engine::Settings;
use crate::model::Scheduler;
use crate::runtime::operator;

/// SlurmUser cannot write in `/etc`, and `state_dir` is in the file that cannot be read.
fn last_good_path(path: &Path) -> PathBuf {
    if path == Path::new(DEFAULT_PATH) {
        "/var/lib/warren/warren.toml.good".into()
    } else {
        path.with_added_extension("good")
    }
}

/// Enough to find the service by, whatever state the file is in.
pub(super) fn locate(path: &Path) -> Config {
    Config::load(path).or_else(|_| Config::load(&last_good_path(path))).unwrap_or_default()
}

/// Those of the file and of its ruleset.
type Contents = [Option<Vec<u8>>; 2];

fn contents(path: &Path, ruleset: Option<&Path>) -> Contents {
    [Some(path), ruleset].map(|file| fs::read(file?).ok())
}

/// Parses only what has changed, since slurmctld keeps the library loaded and waits for each submission.
fn read(path: &Path) -> Result<Settings, ConfigError> {
    static LAST: Mutex<Option<(PathBuf, Contents, Settings)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    let now = contents(path, last.as_ref().and_then(|(.., settings)| settings.config.ruleset.as_deref()));
    if let Some((.., settings)) = last.as_ref().filter(|(known, then, _)| known == path && *then == now) {
        return Ok(settings.clone());
    }
    let settings = Settings::new(Arc::new(Config::load(path)?), Scheduler::Slurm, operator());
    *last = settings.rules.is_ok().then(|| (path.into(), now, settings.clone()));
    Ok(settings)
}

/// The file's settings or, if it has been spoilt, the last good ones with a warning that says so.
pub(super) fn load(path: &Path) -> Result<Settings, ConfigError> {
    let current = read(path);
    let fault = match &current {
        Ok(Settings { rules: Err(error), .. }) => error.to_string(),
        Ok(_) | Err(ConfigError::Unreadable { .. }) => return current,
        Err(error) => error.to_string(),
    };
    let Some(mut last_good) = read(&last_good_path(path)).ok().filter(|it| it.rules.is_ok()) else {
        return current;
    };
    let warning = format!("the last good configuration is in force, because of {fault}");
    Arc::make_mut(&mut last_good.config).warnings.push(warning);
    Ok(last_good)
}

/// Keeps a copy of the file if it is good.
fn remember(path: &Path, text: &[u8]) -> std::io::Result<()> {
    let copy = last_good_path(path);
    let draft = copy.with_added_extension(std::process::id().to_string());
    fs::write(&draft, text)?;
    if read(&draft).is_ok_and(|settings| settings.rules.is_ok()) {
        fs::rename(draft, copy)
    } else {
        fs::remove_file(draft)
    }
}

/// Tells the service when the file, or the ruleset that it names, has changed.
pub(super) struct ConfigWatch {
    pub path: PathBuf,
    ruleset: Option<PathBuf>,
    contents: Option<Contents>,
}

impl ConfigWatch {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), ruleset: None, contents: None }
    }

    pub fn changed(&mut self) -> Option<Result<Arc<Config>, ConfigError>> {
        let text = fs::read(&self.path).ok();
        if self.contents.as_ref().is_none_or(|[known, _]| *known != text) {
            self.ruleset = locate(&self.path).ruleset;
        }
        let contents = [text, self.ruleset.as_ref().and_then(|ruleset| fs::read(ruleset).ok())];
        if self.contents.as_ref() == Some(&contents) {
            return None;
        }
        if let [Some(text), _] = self.contents.insert(contents)
            && let Err(error) = remember(&self.path, text)
        {
            tracing::debug!("cannot keep a copy of the configuration: {error}");
        }
        Some(load(&self.path).map(|settings| settings.config))
    }
}
