//! Cray DataWarp's spellings, and their modern forms.

use super::advice;
use super::header::PREFIX;
use super::pattern::Pattern;
use super::rules::ValueRule;
use super::text::{Word, clipped, quoted};

const SHARING: &str =
    "type=lustre is shared by all nodes, and type=xfs, gfs2 or raw is for each node, as is its capacity";
const ACCESS: [&str; 2] = ["access_mode", "access"];
const TUNING: [&str; 13] = [
    "pool",
    "optimization_strategy",
    "pfs",
    "max_mds",
    "max_file_size",
    "max_files_created",
    "modified_threshold",
    "read_ahead",
    "sync_on_close",
    "sync_to_pfs",
    "write_window_length",
    "write_window_multiplier",
    "client_cache",
];

/// What a directive's words say in DataWarp's terms.
pub struct Reading<'a> {
    command: &'a str,
    arguments: Vec<(&'a str, &'a str)>,
}

impl<'a> Reading<'a> {
    /// `command` is the modern one.
    pub fn new(command: &'a str, arguments: &[Word<'a>]) -> Self {
        const MOST: usize = 20;
        let pairs = arguments.iter().take(MOST).filter_map(|word| word.text.split_once('='));
        Self { command, arguments: pairs.collect() }
    }

    /// The message and the help for an argument that is DataWarp's.
    pub fn fault(&self, key: &str, value: &str) -> Option<(String, String)> {
        let message = format!("{} is Cray DataWarp's", quoted(&format!("{key}={}", clipped(value, 40))));
        let help = match key {
            _ if !self.is_obsolete(key, value) => return None,
            "type" if value == "list" => {
                format!("write one {} for each entry, with no type; there are no file lists", self.command)
            }
            "type" if self.is_copy() => {
                "remove it; a copy takes no type, and copies a file or a directory alike".into()
            }
            "pool" => {
                "remove it, or choose one of the site's profiles with profile=; there are no pools".into()
            }
            _ if TUNING.contains(&key) => {
                "remove it; the site's profiles tune storage now, chosen with profile=".into()
            }
            _ if !self.makes_volume() => "remove it; a volume's type decides how it is shared".into(),
            "type" if value == "cache" => {
                format!(
                    "write {}, and stage data with copy_in and copy_out; there is no cache, and {SHARING}",
                    self.modern()
                )
            }
            _ => format!("write {}; {SHARING}", self.modern()),
        };
        Some((message, help))
    }

    /// The directive as it is written today, or two of them for storage that was both striped and private.
    pub fn modern(&self) -> String {
        let access = self.arguments.iter().find(|(key, _)| ACCESS.contains(key)).map_or("", |(_, mode)| mode);
        let has_type = self.value("type").is_some_and(|kind| !self.is_obsolete("type", kind));
        match (access.contains("striped"), access.contains("private")) {
            _ if has_type || !self.makes_volume() => self.spelt(None, ""),
            (true, true) => {
                format!("{} and {}", self.spelt(Some("lustre"), ""), self.spelt(Some("xfs"), "-private"))
            }
            (false, true) => self.spelt(Some("xfs"), ""),
            _ => self.spelt(Some("lustre"), ""),
        }
    }

    fn spelt(&self, kind: Option<&str>, name_suffix: &str) -> String {
        let mut words = vec![PREFIX.to_owned(), self.command.to_owned()];
        words.extend(kind.map(|kind| format!("type={kind}")));
        for &(key, value) in self.arguments.iter().filter(|(key, value)| !self.is_obsolete(key, value)) {
            let corrected =
                |pattern| advice::corrected(value, &ValueRule::Text(pattern)).unwrap_or(value.into());
            words.push(match key {
                "name" => format!("name={}{name_suffix}", corrected(Pattern::Name)),
                "capacity" => format!("capacity={}", corrected(Pattern::Capacity)),
                _ => format!("{key}={}", reference(value)),
            });
        }
        if self.makes_volume() && self.value("name").is_none() {
            words.push(format!("name=scratch{name_suffix}"));
        }
        words.join(" ")
    }

    fn is_obsolete(&self, key: &str, value: &str) -> bool {
        let is_old_type = ["scratch", "cache"].contains(&value) || self.is_copy();
        ACCESS.contains(&key) || TUNING.contains(&key) || key == "type" && is_old_type
    }

    fn value(&self, wanted: &str) -> Option<&str> {
        self.arguments.iter().find(|(key, _)| *key == wanted).map(|(_, value)| *value)
    }

    fn is_copy(&self) -> bool {
        matches!(self.command, "copy_in" | "copy_out")
    }

    fn makes_volume(&self) -> bool {
        matches!(self.command, "jobdw" | "create_persistent")
    }
}

/// DataWarp's variables named the access mode, and today's name the volume.
fn reference(path: &str) -> String {
    let path = path.replacen("$DW_PERSISTENT_STRIPED_", "$DW_PERSISTENT_", 1);
    ["$DW_JOB_STRIPED", "$DW_JOB_PRIVATE"]
        .iter()
        .fold(path, |path, old| path.replacen(old, "$DW_JOB_<name>", 1))
}
