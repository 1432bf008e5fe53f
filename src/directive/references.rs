//! What copies and containers point at: a volume of this job, or a path on a global file system.

use std::collections::{HashMap, HashSet};

use super::arguments::Draft;
use super::diagnostic::Report;
use super::meaning::{
    Crossing, JOB_VARIABLE, Location, PERSISTENT_VARIABLE, SHELL_CHARACTERS, shell_character, variable,
};
use super::rules::Rules;
use super::symbols::{below, climbs_out, has_symbol, symbols_in};
use super::text::{Word, clipped, listed, quoted, unquoted};
use super::{advice, datawarp};
use crate::model::{FsType, nearest};

pub fn check(drafts: &[Draft<'_>], rules: &Rules, report: &mut Report) {
    let job = Job {
        scratch: Volumes::declared(drafts, "jobdw", JOB_VARIABLE),
        persistent: Volumes::declared(drafts, "persistentdw", PERSISTENT_VARIABLE),
        global_roots: rules.global_roots.as_deref(),
        reaches_a_shell: rules.reaches_a_shell,
    };
    for draft in drafts {
        let earlier_faults = report.faults();
        match draft.command {
            "copy_in" => job.check_copy(draft, "destination", report),
            "copy_out" => job.check_copy(draft, "source", report),
            "container" => job.check_container(draft, report),
            _ => {}
        }
        if rules.reaches_a_shell && report.faults() == earlier_faults {
            check_plain_text(draft, report);
        }
        let has_container = || drafts.iter().any(|draft| draft.command == "container");
        let needs_container =
            |words: &Word<'_>| words.text.split(',').any(|word| NEEDS_CONTAINER.contains(&word));
        if let Some(words) =
            draft.value("requires").filter(|words| needs_container(words) && !has_container())
        {
            let message =
                format!("{} gives a job without a container no server and no token", quoted(words.text));
            report.warn(words, message, "add the #DW container line of your site's profile for it");
        }
    }
}

const NEEDS_CONTAINER: [&str; 2] = ["copy-offload", "user-container-auth"];

/// nnf-dm runs a copy's paths through a root shell, and a site's profiles may do so with any other value.
fn check_plain_text(draft: &Draft<'_>, report: &mut Report) {
    let has_passed =
        |word: &&Word<'_>| draft.value(word.text.split('=').next().unwrap_or_default()).is_some();
    for word in draft.written.iter().filter(has_passed) {
        if let Some((at, character)) = shell_character(word.text) {
            let (sign, _) = word.split_at(at).1.split_at(character.len_utf8());
            let message = format!(
                "the character {character} in {} is not plain text to NNF's shell",
                quoted(word.text)
            );
            let help = format!("write it in full, with none of {SHELL_CHARACTERS} and no ~ or # in front");
            report.fault(sign, message, help);
        }
    }
}

/// The volumes that one command declares, even in directives that are at fault.
struct Volumes<'a> {
    command: &'static str,
    prefix: &'static str,
    /// In the order written.
    names: Vec<&'a str>,
    types: HashMap<&'a str, Option<&'a str>>,
    read_only: HashSet<&'a str>,
}

impl<'a> Volumes<'a> {
    fn declared(drafts: &[Draft<'a>], command: &'static str, prefix: &'static str) -> Self {
        let declaring = drafts.iter().filter(|draft| draft.command == command);
        let read_only = declaring.clone().filter(|draft| draft.written_value("access") == Some("ro"));
        let volumes: Vec<_> = declaring
            .filter_map(|draft| Some((draft.written_value("name")?, draft.written_value("type"))))
            .collect();
        Self {
            command,
            prefix,
            names: volumes.iter().map(|(name, _)| *name).collect(),
            types: volumes.into_iter().collect(),
            read_only: read_only.filter_map(|draft| draft.written_value("name")).collect(),
        }
    }

    fn is(&self, name: &str, kind: &str) -> bool {
        self.types.get(name) == Some(&Some(kind))
    }

    /// The volume that `wrong` most likely stands for, or failing that the first.
    fn likeliest(&self, wrong: &str) -> Option<String> {
        // Edit distance is slow, and a guess among hundreds is worth little.
        let names = || self.names.iter().copied().take(20);
        let by_type = || names().find(|name| self.is(name, &wrong.to_lowercase()));
        let contained = || names().filter(|name| wrong.ends_with(name)).max_by_key(|name| name.len());
        let name =
            contained().or_else(|| nearest(wrong, names())).or_else(by_type).or_else(|| names().next())?;
        Some(clipped(name, 100))
    }

    fn reference(&self, name: &str) -> String {
        format!("${}", variable(self.prefix, name))
    }

    fn declaration(&self, name: &str) -> String {
        let name = Some(advice::name(&clipped(name, 60)))
            .filter(|name| !name.is_empty())
            .unwrap_or("scratch".into());
        let sizing = if self.command == "jobdw" { " type=gfs2 capacity=10GiB" } else { "" };
        format!("#DW {}{sizing} name={name}", self.command)
    }
}

struct Job<'a> {
    scratch: Volumes<'a>,
    persistent: Volumes<'a>,
    global_roots: Option<&'a [String]>,
    reaches_a_shell: bool,
}

impl Job<'_> {
    /// `rabbit_end` is the key that must point into a volume.
    fn check_copy(&self, draft: &Draft<'_>, rabbit_end: &str, report: &mut Report) {
        let is_volume = |path: &str| !matches!(Location::from(path), Location::Global(_));
        let earlier_faults = report.faults();
        for key in ["source", "destination"] {
            let Some(end) = self.end(draft, key).filter(|_| !report.is_full()) else { continue };
            if self.check_own_words(draft, end, report) {
                continue;
            }
            match Location::from(end.text) {
                Location::Job { volume, path } => {
                    self.check_inside(key, end, &self.scratch, &volume, &path, report)
                }
                Location::Persistent { volume, path } => {
                    self.check_inside(key, end, &self.persistent, &volume, &path, report)
                }
                Location::Global(path) if key == rabbit_end && path.starts_with(['/', '%']) => {
                    let is_backwards = draft.arguments.iter().any(|argument| is_volume(argument.value.text));
                    let opposite = if key == "source" { "copy_in" } else { "copy_out" };
                    let help = if is_backwards {
                        format!("swap source and destination, or write {opposite}")
                    } else {
                        format!("write {key}={}/...; {ESCAPING}", self.some_reference(""))
                    };
                    report.fault(
                        end,
                        format!("{key} {} of {} is not in a volume", quoted(&path), draft.command),
                        help,
                    );
                }
                Location::Global(_) => self.check_global(key, end, report),
            }
        }
        if let Some(missing) = draft.value("missing").filter(|_| self.reaches_a_shell) {
            let help = "remove it, and have the job make the source on every node";
            report.fault(missing, "the dws back end cannot do missing=ok", help);
        }
        if report.faults() == earlier_faults {
            self.check_crossing(draft, report);
        }
        let is_sound_copy_out = draft.command == "copy_out" && report.faults() == earlier_faults;
        let destination = self.end(draft, "destination").filter(|_| is_sound_copy_out);
        if let Some(end) = destination.filter(|end| matches!(Location::from(end.text), Location::Job { .. }))
        {
            let message = format!("{} is deleted with the job, and this copy with it", quoted(end.text));
            report.warn(end, message, "copy results to a global path or a persistent volume");
        }
    }

    /// One end of a copy, without its quotes if the back end can carry what they may hold.
    fn end<'a>(&self, draft: &Draft<'a>, key: &str) -> Option<Word<'a>> {
        let end = draft.value(key)?;
        Some(if self.reaches_a_shell { end } else { Word { text: unquoted(end.text), ..end } })
    }

    /// Quotes and symbols. True if there is a fault.
    fn check_own_words(&self, draft: &Draft<'_>, end: Word<'_>, report: &mut Report) -> bool {
        let ends =
            ["source", "destination"].map(|key| self.end(draft, key).map(|end| Location::from(end.text)));
        let is_shared = |end: &Location| matches!(end, Location::Job { volume, .. } if ["lustre", FsType::SHARED].iter().any(|kind| self.scratch.is(volume, kind)));
        let (shown, is_per_node) = (quoted(end.text), has_symbol(end.text, 'n'));
        let (message, help) = if self.reaches_a_shell && end.text.contains(char::is_whitespace) {
            (
                format!("the dws back end cannot copy {shown}, which holds a space"),
                "give it a name without one",
            )
        } else if self.reaches_a_shell && is_per_node {
            (
                format!("the dws back end cannot do the %n in {shown}"),
                "remove it; each slice lands in a directory of its own",
            )
        } else if is_per_node && (end.text.starts_with('$') || ends.iter().flatten().any(is_shared)) {
            (
                format!("the %n in {shown} has no node to stand for"),
                "use %n only in the absolute path of a copy to or from an xfs or gfs2 volume",
            )
        } else if symbols_in(end.text).any(|(letter, at)| letter == 'd' && at > 0) {
            (
                format!("the %d in {shown} is the working directory, so it can only begin a path"),
                "write %% for a % sign",
            )
        } else {
            return false;
        };
        report.fault(end, message, help);
        true
    }

    /// Placement does the same for persistent volumes, whose types are not written in the job.
    fn check_crossing(&self, draft: &Draft<'_>, report: &mut Report) {
        let kind = |key| match Location::from(self.end(draft, key)?.text) {
            Location::Job { volume, .. } => {
                self.scratch.types.get(&*volume).copied()??.parse::<FsType>().ok()
            }
            _ => None,
        };
        let Some((source, destination)) = kind("source").zip(kind("destination")) else { return };
        match Crossing::of(draft.command == "copy_in", source, destination) {
            Some(crossing @ Crossing::Impossible) => {
                report.fault(draft.word, crossing.to_string(), "copy in the job instead")
            }
            Some(crossing) => report.warn(
                draft.word,
                crossing.by_nnf(self.reaches_a_shell).to_string(),
                "look for the files there",
            ),
            None => {}
        }
    }

    /// These are legal in a file's name, so they are not refused unless a shell would expand them.
    fn warn_of_expansion(&self, end: Word<'_>, path: &str, report: &mut Report) {
        if let Some(sign) = path.matches(['$', '*']).find(|_| !self.reaches_a_shell) {
            let message = format!("`{sign}` in {} is taken literally", quoted(end.text));
            let help = match sign {
                "*" => "copy the directory that holds the files; wildcards are not expanded",
                _ => {
                    "write the path in full, or %u for the user and %j for the job; variables are not expanded"
                }
            };
            report.warn(end, message, help);
        }
    }

    fn check_inside(
        &self,
        key: &str,
        end: Word<'_>,
        volumes: &Volumes<'_>,
        name: &str,
        path: &str,
        report: &mut Report,
    ) {
        let (reference, _) = end.split_at(end.text.len() - path.len());
        // A name such as `my_data` is at fault where it is declared.
        let written = &reference.text[1 + volumes.prefix.len()..];
        if !volumes.types.contains_key(name) && (report.faults() == 0 || !volumes.types.contains_key(written))
        {
            let other =
                [&self.scratch, &self.persistent].into_iter().find(|other| other.types.contains_key(name));
            let guess = other
                .map(|other| other.reference(name))
                .or_else(|| Some(volumes.reference(&volumes.likeliest(datawarp::kind_for(name))?)));
            let is_datawarp = ["STRIPED", "PRIVATE", "LDBAL"].iter().any(|mode| name.starts_with(mode));
            let help = match guess {
                Some(guess) if is_datawarp => format!(
                    "write {guess}; DataWarp's variables are gone, and a reference has the volume's name"
                ),
                Some(guess) => format!("write {guess}, or add {}", volumes.declaration(name)),
                None if is_datawarp => format!(
                    "write ${}<name>, with the name of a {} directive",
                    volumes.prefix, volumes.command
                ),
                None => format!("add {}", volumes.declaration(name)),
            };
            report.fault(
                reference,
                format!("{key} {} names no {} of this job", quoted(reference.text), volumes.command),
                help,
            );
        } else if volumes.is(name, "raw") {
            let message = format!("{key} {} is raw, and has no files to copy", quoted(reference.text));
            report.fault(reference, message, "give the volume type=xfs, gfs2 or lustre");
        } else if key == "destination" && volumes.read_only.contains(name) {
            let message = format!("{key} {} is read-only in this job", quoted(reference.text));
            report.fault(reference, message, "remove access=ro from its persistentdw line");
        } else if climbs_out(path) {
            let message = format!("{key} {} leaves its volume", quoted(end.text));
            report.fault(end, message, "write the path without `..`");
        } else {
            self.warn_of_expansion(end, path, report);
        }
    }

    fn check_global(&self, key: &str, end: Word<'_>, report: &mut Report) {
        let (path, shown) = (end.text, quoted(end.text));
        let roots = self.global_roots.unwrap_or_default();
        let somewhere = match roots {
            [] => "an absolute path".to_owned(),
            roots => format!("an absolute path under {}", listed(roots, "or")),
        };
        let within = || below(path, roots);
        let (message, help) = if path.is_empty() {
            (
                format!("{key} is empty"),
                format!("write {} or {somewhere}; {ESCAPING}", self.some_reference("")),
            )
        } else if path.starts_with("%d") && ["source", "destination"].contains(&key) {
            // Where it leads is known once the job has been submitted.
            return self.warn_of_expansion(end, path, report);
        } else if !path.starts_with('/') {
            let help = self.respelt(path).unwrap_or_else(|| match path.starts_with(['$', '~']) {
                true => {
                    format!("write {somewhere}; only $DW_JOB_<name> and $DW_PERSISTENT_<name> are expanded")
                }
                false => format!("write {somewhere}, or begin it with %d/ for the job's working directory"),
            });
            (format!("{key} {shown} is not an absolute path or a volume"), help)
        } else if self.global_roots.is_none() || within().any(|rest| !climbs_out(rest)) {
            return self.warn_of_expansion(end, path, report);
        } else if roots.is_empty() {
            (
                format!("{key} {shown} is out of reach, since the site has no global_roots"),
                "use a persistent volume".into(),
            )
        } else {
            let dots = if within().next().is_some() { ", without `..`" } else { "" };
            (
                format!("{key} {shown} is outside the global file systems"),
                format!("write {somewhere}{dots}; the site's global_roots allow no other"),
            )
        };
        report.fault(end, message, help);
    }

    /// The fix for a path in quotes, or for a reference with braces, a backslash, no `$` or an old prefix.
    fn respelt(&self, path: &str) -> Option<String> {
        let tidy = advice::tidied(&clipped(path, 200));
        if tidy.starts_with('/') {
            return Some(format!("write {tidy}, without quotes"));
        }
        let (head, tail) = tidy.split_at(tidy.find('/').unwrap_or(tidy.len()));
        let head = head.trim_matches(|c| "\\${}()".contains(c));
        let upper = head.to_ascii_uppercase();
        let spellings =
            [(&self.scratch, ["DW_JOB", "JOB_DW"]), (&self.persistent, ["DW_PERSISTENT", "PERSISTENT_DW"])];
        spellings.into_iter().find_map(|(volumes, prefixes)| {
            let prefix = prefixes.into_iter().find(|prefix| upper.starts_with(prefix))?;
            let name = head[prefix.len()..].trim_start_matches('_').replace('_', "-");
            let name = volumes.likeliest(&name).unwrap_or(name);
            Some(format!(
                "write {}{tail}; a reference takes a $, and no braces, quotes or backslash",
                volumes.reference(&name)
            ))
        })
    }

    fn some_reference(&self, like: &str) -> String {
        let mut kinds = [&self.scratch, &self.persistent].into_iter();
        kinds
            .find_map(|volumes| Some(volumes.reference(&volumes.likeliest(like)?)))
            .unwrap_or("$DW_JOB_<name>".into())
    }

    fn check_container(&self, draft: &Draft<'_>, report: &mut Report) {
        for argument in &draft.arguments {
            let (key, value) = (argument.key, argument.value);
            let volumes =
                [&self.scratch, &self.persistent].into_iter().find(|volumes| key.starts_with(volumes.prefix));
            match volumes {
                _ if report.is_full() => return,
                Some(volumes) if !volumes.types.contains_key(value.text) => {
                    let help = match volumes.likeliest(&value.text.replace('_', "-")) {
                        Some(name) => {
                            format!("write {key}={name}, or add {}", volumes.declaration(value.text))
                        }
                        None => format!("add {}", volumes.declaration(value.text)),
                    };
                    report.fault(
                        value,
                        format!("{} in {key} names no {} of this job", quoted(value.text), volumes.command),
                        help,
                    );
                }
                Some(volumes) if volumes.is(value.text, "xfs") => {
                    let message = format!("{} is xfs, which a container cannot mount", quoted(value.text));
                    report.fault(value, message, "give the volume type=gfs2, lustre or raw");
                }
                None if key.starts_with("DW_GLOBAL_") => self.check_global(key, value, report),
                _ => {}
            }
        }
    }
}

const ESCAPING: &str = "on a command line, use single quotes so that the shell leaves $DW_JOB_<name> alone";
