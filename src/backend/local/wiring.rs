//! The mapping file, which may be late, half written or replaced.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::config::Mapping;
use crate::model::Topology;

/// Changes whenever the file does.
type Signature = Option<(u64, u64, i64, i64)>;

/// The last good topology, or what is being waited for.
pub type Wired = Result<Arc<Topology>, String>;

pub struct Wiring {
    path: Option<PathBuf>,
    seen: Option<Signature>,
    wired: Wired,
}

impl Wiring {
    pub fn new(path: Option<PathBuf>) -> Self {
        let unset = "rabbit.mapping to be set: the local back end takes its rabbits from that file";
        Self { path, seen: None, wired: Err(unset.into()) }
    }

    /// Looks at the file only if no good one has been read yet.
    pub fn current(&mut self) -> Wired {
        if self.wired.is_ok() { self.wired.clone() } else { self.refresh() }
    }

    pub fn refresh(&mut self) -> Wired {
        let Some(path) = &self.path else { return self.wired.clone() };
        let signature =
            path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        if self.seen.replace(signature) != Some(signature) {
            match (Mapping::load(path).map(|mapping| Topology::from(mapping.to_rabbits())), &self.wired) {
                (Ok(new), Ok(old)) if new == **old => {}
                (Ok(new), _) => self.wired = Ok(new.into()),
                (Err(error), Ok(_)) => tracing::warn!("keeping the last good mapping: {error}"),
                (Err(error), Err(_)) => self.wired = Err(format!("the rabbit mapping ({error})")),
            }
        }
        self.wired.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_replacement_keeps_the_last_good_mapping() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut wiring = Wiring::new(Some(file.path().into()));
        std::fs::write(
            &file,
            r#"{"computes": {"n": "r"}, "rabbits": {"r": {"capacity": 1, "hostlist": "n"}}}"#,
        )
        .unwrap();
        let good = wiring.refresh().unwrap();
        std::fs::write(&file, "{").unwrap();
        assert_eq!(wiring.refresh(), Ok(Arc::clone(&good)));
        file.close().unwrap();
        assert_eq!(wiring.refresh(), Ok(good));
    }
}
