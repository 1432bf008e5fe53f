//! `%j` and its kin in a copy's paths. They are those of Slurm's burst-buffer scripts, and Warren's own `%n`.

use serde::{Deserialize, Serialize};

use super::meaning::{Command, Directive, Location, SHELL_CHARACTERS};
use super::text::quoted;

/// Slurm's task id for a job that is in no array.
const NO_TASK: u64 = 4_294_967_294;

/// What the symbols stand for in one job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symbols {
    pub job: String,
    /// The array's id and the task's, if the job is a task of an array.
    pub task: Option<(u64, u64)>,
    pub name: String,
    pub directory: String,
    /// Empty until the runtime has looked it up.
    pub user: String,
}

/// Why a path will not do once its symbols are replaced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadExpansion {
    #[error("{} is outside the global file systems; the site's global_roots allow no other", quoted(.0))]
    OutOfRoots(String),
    #[error("{} is not an absolute path, since the job has no working directory for %d", quoted(.0))]
    Relative(String),
    #[error(
        "{} holds {character:?}, which NNF's shell would not take as plain text; change the job's name or directory",
        quoted(path)
    )]
    NotPlain { path: String, character: char },
}

/// Each symbol's letter and offset.
pub(super) fn symbols_in(path: &str) -> impl Iterator<Item = (char, usize)> {
    let mut characters = path.char_indices();
    std::iter::from_fn(move || {
        let (at, _) = characters.find(|(_, character)| *character == '%')?;
        Some((characters.next()?.1, at))
    })
}

pub(super) fn has_symbol(path: &str, letter: char) -> bool {
    symbols_in(path).any(|(found, _)| found == letter)
}

/// Whether `..` at any point leads above the directory where `path` starts.
pub(super) fn climbs_out(path: &str) -> bool {
    let depth = path.split('/').try_fold(0_usize, |depth, step| match step {
        "" | "." => Some(depth),
        ".." => depth.checked_sub(1),
        _ => Some(depth + 1),
    });
    depth.is_none()
}

/// What is left of `path` below each root that it begins with. NNF compares text, so `//lus` is not under `/lus`.
pub(super) fn below<'a>(path: &'a str, roots: &'a [String]) -> impl Iterator<Item = &'a str> {
    let rests = roots.iter().filter_map(|root| path.strip_prefix(root.trim_end_matches('/')));
    rests.filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A name stays one part of a path, whatever it holds.
fn as_file_name(name: &str) -> String {
    match name.chars().all(|character| character == '.') {
        true => "_".repeat(name.len().max(1)),
        false => name.replace(|character: char| character == '/' || character.is_control(), "_"),
    }
}

impl Symbols {
    /// The pieces between which a node's index goes. A path with no `%n` is one piece.
    pub fn expand(&self, path: &str) -> Vec<String> {
        let (array, task) =
            self.task.map_or((self.job.clone(), NO_TASK), |(array, task)| (array.to_string(), task));
        let (mut pieces, mut piece, mut copied) = (Vec::new(), String::new(), 0);
        for (letter, at) in symbols_in(path) {
            let value = match letter {
                '%' => "%".into(),
                'j' => self.job.clone(),
                'A' => array.clone(),
                'a' => task.to_string(),
                'b' => (task % 10).to_string(),
                'd' => self.directory.clone(),
                'u' => as_file_name(&self.user),
                'x' => as_file_name(&self.name),
                'n' => String::new(),
                _ => continue,
            };
            piece.extend([&path[copied..at], &value]);
            copied = at + 2;
            if letter == 'n' {
                pieces.push(std::mem::take(&mut piece));
            }
        }
        pieces.push(piece + &path[copied..]);
        pieces
    }

    /// Does for the expanded paths what the rules did for the written ones.
    pub fn check(
        &self,
        directive: &Directive,
        roots: Option<&[String]>,
        reaches_a_shell: bool,
    ) -> Result<(), BadExpansion> {
        for end in directive.ends().filter(|end| end.path().contains('%')) {
            let path = self.expand(end.path()).join("0");
            let is_special = |character: &char| {
                SHELL_CHARACTERS.contains(*character) || character.is_whitespace() || character.is_control()
            };
            let is_within = |roots| below(&path, roots).any(|rest| !climbs_out(rest));
            match (end, path.chars().find(is_special).filter(|_| reaches_a_shell)) {
                (_, Some(character)) => return Err(BadExpansion::NotPlain { path, character }),
                (Location::Global(_), _) if !path.starts_with('/') || self.lacks_directory(end) => {
                    return Err(BadExpansion::Relative(end.path().into()));
                }
                (Location::Global(_), _) if !roots.is_none_or(is_within) => {
                    return Err(BadExpansion::OutOfRoots(path));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn lacks_directory(&self, end: &Location) -> bool {
        self.directory.is_empty() && has_symbol(end.path(), 'd')
    }
}

impl Location {
    pub fn path(&self) -> &str {
        let (Self::Job { path, .. } | Self::Persistent { path, .. } | Self::Global(path)) = self;
        path
    }
}

impl Directive {
    /// A copy's source and destination.
    pub fn ends(&self) -> impl Iterator<Item = &Location> {
        match self.command() {
            Command::CopyIn { source, destination } | Command::CopyOut { source, destination } => {
                Some([source, destination])
            }
            _ => None,
        }
        .into_iter()
        .flatten()
    }

    pub fn has_symbols(&self) -> bool {
        self.ends().any(|end| end.path().contains('%'))
    }

    pub fn has_symbol(&self, letter: char) -> bool {
        self.ends().any(|end| has_symbol(end.path(), letter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symbols(name: &str, directory: &str) -> Symbols {
        Symbols {
            job: "19".into(),
            task: Some((7, 12)),
            name: name.into(),
            directory: directory.into(),
            user: "ann".into(),
        }
    }

    #[test]
    fn each_symbol_is_replaced_once_and_what_it_stands_for_stays_text() {
        let expand = |name, path| symbols(name, "/home/%j").expand(path);
        assert_eq!(expand("run", "%d/%u/%x-%j-%A_%a.%b/100%%/%q%"), ["/home/%j/ann/run-19-7_12.2/100%/%q%"]);
        assert_eq!(expand("%n", "/out/%x/%n.%%n/%n"), ["/out/%n/", ".%n/", ""]);
        assert_eq!(
            ["../../etc", "..", "", "a\nb"].map(|name| expand(name, "/o/%x").concat()),
            ["/o/.._.._etc", "/o/__", "/o/_", "/o/a_b"]
        );
        assert_eq!(Symbols { task: None, ..symbols("", "") }.expand("%A %a"), ["19 4294967294"]);
    }

    #[test]
    fn an_expanded_path_keeps_to_the_roots_and_to_plain_text_for_a_shell() {
        let copy: Directive = "#DW copy_out source=$DW_JOB_work/%x destination=%d/out".parse().unwrap();
        let check =
            |name, directory, shell| symbols(name, directory).check(&copy, Some(&["/lus".into()]), shell);
        assert_eq!(check("my run;", "/lus/me", false), Ok(()));
        assert!(matches!(check("a", "/lus/../etc", false), Err(BadExpansion::OutOfRoots(_))));
        assert!(matches!(check("a", "", false), Err(BadExpansion::Relative(_))));
        assert!(matches!(check("$(id)", "/lus", true), Err(BadExpansion::NotPlain { character: '$', .. })));
        assert!(matches!(check("a", "/lus/a b", true), Err(BadExpansion::NotPlain { character: ' ', .. })));
    }
}
