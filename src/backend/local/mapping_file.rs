//! The mapping file, which may be late, half written or replaced.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::config::{ConfigError, Mapping};
use crate::model::Topology;

/// Each completes "waiting for ...".
#[derive(Clone, Debug, thiserror::Error)]
pub enum MappingError {
    #[error("rabbit.mapping to be set: the local back end takes its rabbits from that file")]
    Unset,
    #[error("the rabbit mapping ({0})")]
    Unreadable(Arc<ConfigError>),
}

/// Changes whenever the file does.
pub type Signature = Option<(u64, u64, i64, i64)>;

pub struct MappingFile {
    path: Option<PathBuf>,
    seen: Option<Signature>,
    last_good: Result<Arc<Topology>, MappingError>,
}

impl MappingFile {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, seen: None, last_good: Err(MappingError::Unset) }
    }

    /// Looks at the file only if no good one has been read yet.
    pub fn topology(&mut self) -> Result<Arc<Topology>, MappingError> {
        if self.last_good.is_err() {
            self.refresh();
        }
        self.last_good.clone()
    }

    /// Reads the file if it has changed.
    pub fn refresh(&mut self) -> Signature {
        let path = self.path.as_ref()?;
        let signature =
            path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        if self.seen.replace(signature) != Some(signature) {
            match (Mapping::load(path).map(|mapping| Topology::from(mapping.to_rabbits())), &self.last_good) {
                (Ok(new), Ok(old)) if new == **old => {}
                (Ok(new), _) => self.last_good = Ok(new.into()),
                (Err(error), Ok(_)) => tracing::warn!("keeping the last good mapping: {error}"),
                (Err(error), Err(_)) => self.last_good = Err(MappingError::Unreadable(error.into())),
            }
        }
        signature
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_replacement_keeps_the_last_good_mapping() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut mapping = MappingFile::new(Some(file.path().into()));
        std::fs::write(
            &file,
            r#"{"computes": {"n": "r"}, "rabbits": {"r": {"capacity": 1, "hostlist": "n"}}}"#,
        )
        .unwrap();
        let good = mapping.topology().unwrap();
        std::fs::write(&file, "{").unwrap();
        mapping.refresh();
        assert_eq!(mapping.topology().unwrap(), good);
        file.close().unwrap();
        mapping.refresh();
        assert_eq!(mapping.topology().unwrap(), good);
    }
}
