//! The line that marks a job as Warren's, in its BurstBuffer field, which its owner cannot change.
//!
//! It carries the directives, so that one `squeue` tells everything, and in base64, so that Slurm
//! finds no `capacity=` or `%` in it. Forging one gains nothing: it is checked like any other source.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::directive::Source;

/// `#` and the `Directive` of burst_buffer.conf.
pub(super) const PREFIX: &str = "#WARREN";

/// Of a BurstBuffer field.
const LONGEST: usize = 8192;

/// Queued jobs keep this across upgrades. A field added later needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marker {
    pub source: Source,
    /// The owner's own `--exclude`, since Warren replaces the job's list.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub excluded: String,
    /// Whether the owner gave no node count, which `squeue` does not show.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_node_count: bool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "under Slurm these directives take {0} bytes, and a job has room for {LONGEST}; use fewer or shorter ones, or a preset"
)]
pub struct TooLong(usize);

/// For `warren check`.
pub fn check_length(source: &Source) -> Result<(), TooLong> {
    Marker { source: source.clone(), ..Marker::default() }.line().map(drop)
}

pub(super) fn encode(value: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(serde_json::to_vec(value).unwrap_or_default())
}

pub(super) fn decode<T: serde::de::DeserializeOwned>(word: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(word.trim()).ok()?).ok()
}

impl Marker {
    pub fn line(&self) -> Result<String, TooLong> {
        let line = format!("{PREFIX} {}", encode(self));
        if line.len() <= LONGEST { Ok(line) } else { Err(TooLong(line.len())) }
    }

    /// From a BurstBuffer field or a script. Slurm puts the line that job_submit adds before any other.
    pub fn find(text: &str) -> Option<Self> {
        let line = text.lines().find_map(|line| line.strip_prefix(PREFIX))?;
        let unreadable = || Self { source: Source::of_attribute("damaged-marker-line"), ..Self::default() };
        Some(decode(line).unwrap_or_else(unreadable))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directive::Rules;

    #[test]
    fn a_marker_of_the_first_release_is_still_read() {
        let stored =
            r##"{"source":{"attribute":[{"text":"#DW persistentdw name=data"}]},"excluded":"c[1-2]"}"##;
        let marker =
            Marker::find(&format!("#!/bin/sh\n#WARREN {}\n#WARREN other", URL_SAFE_NO_PAD.encode(stored)))
                .unwrap();
        assert_eq!(
            Rules::default().validate(&marker.source).unwrap()[0].text(),
            "#DW persistentdw name=data"
        );
        assert_eq!(marker.excluded, "c[1-2]");
        assert_eq!(Marker::find(&marker.line().unwrap()), Some(marker));
    }

    #[test]
    fn a_damaged_marker_is_refused_rather_than_ignored() {
        assert!(Rules::default().validate(&Marker::find("#WARREN ???").unwrap().source).is_err());
    }
}
