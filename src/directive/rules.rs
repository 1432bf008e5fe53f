//! What a site allows: DWS's rules for each command, its presets, and where copies may reach.

use std::collections::BTreeMap;

use super::meaning::OWN_KEYS;
use super::pattern::Pattern;
use crate::model::{FsType, Pool};

#[derive(Clone, Debug)]
pub struct Rules {
    /// A directive must pass every rule that has its command.
    pub commands: Vec<CommandRule>,
    /// Attribute texts by name.
    pub presets: BTreeMap<String, Vec<String>>,
    /// `None` allows any absolute path.
    pub global_roots: Option<Vec<String>>,
    /// The back end puts values into shell commands without quoting them, as NNF does with a copy's paths.
    pub reaches_a_shell: bool,
    /// If there are any, each new volume must come from one of these.
    pub pools: Vec<Pool>,
}

#[derive(Clone, Debug)]
pub struct CommandRule {
    pub command: String,
    /// The first whose key matches applies.
    pub arguments: Vec<ArgumentRule>,
}

#[derive(Clone, Debug)]
pub struct ArgumentRule {
    pub key: Pattern,
    pub value: ValueRule,
    pub required: bool,
    pub needs_value: bool,
    /// No two arguments in a job that name the same scope here have the same value.
    pub unique_within: Option<String>,
}

#[derive(Clone, Debug)]
pub enum ValueRule {
    Any,
    Text(Pattern),
    /// Different words, separated by commas. Each matches one of the patterns, if there are any.
    List(Vec<Pattern>),
    Integer {
        min: Option<i64>,
        max: Option<i64>,
    },
    /// `true` or `false`, in any case.
    Bool,
}

/// NNF's rules.
impl Default for Rules {
    fn default() -> Self {
        Self::with_types(FsType::ALL.map(FsType::name).into())
    }
}

impl Rules {
    /// NNF's rules, with the words that only Warren's own back ends know.
    pub fn without_dws(pools: Vec<Pool>) -> Self {
        let types = FsType::ALL.map(FsType::name).into_iter().chain([FsType::SHARED]).collect();
        Self { reaches_a_shell: false, pools, ..Self::with_types(types) }
    }

    fn with_types(types: Vec<&str>) -> Self {
        let keyed = |key, value, required| ArgumentRule {
            key,
            value,
            required,
            needs_value: true,
            unique_within: None,
        };
        let required = |key, value| keyed(Pattern::one_of([key]), value, true);
        let optional = |key, value| keyed(Pattern::one_of([key]), value, false);
        let name = || ValueRule::Text(Pattern::Name);
        let size = || ValueRule::Text(Pattern::Capacity);
        let kind = || required("type", ValueRule::Text(Pattern::one_of(types.clone())));
        let unique_name = |scope: &str| ArgumentRule {
            unique_within: Some(format!("{scope}_name")),
            ..required("name", name())
        };
        let profile = || optional("profile", name());
        let requires = || {
            optional(
                "requires",
                ValueRule::List(vec![Pattern::one_of(["copy-offload", "user-container-auth"])]),
            )
        };
        let copy =
            || vec![required("source", ValueRule::Any), required("destination", ValueRule::Any), profile()];
        let binding = keyed(Pattern::Binding, ValueRule::Any, false);
        let commands = [
            (
                "jobdw",
                vec![kind(), required("capacity", size()), unique_name("jobdw"), profile(), requires()],
            ),
            (
                "create_persistent",
                vec![kind(), optional("capacity", size()), unique_name("create_persistent"), profile()],
            ),
            ("persistentdw", vec![required("name", name()), requires()]),
            ("destroy_persistent", vec![unique_name("destroy_persistent")]),
            ("copy_in", copy()),
            ("copy_out", copy()),
            ("container", vec![required("name", name()), required("profile", name()), binding]),
        ];
        let commands = commands
            .map(|(command, arguments)| CommandRule { command: command.into(), arguments }.with_own_keys());
        Self {
            commands: commands.into(),
            presets: BTreeMap::new(),
            global_roots: None,
            reaches_a_shell: true,
            pools: Vec::new(),
        }
    }

    /// Takes a site's rules in place of ours, for the commands that they cover.
    pub fn adopt(&mut self, site: Vec<CommandRule>) {
        self.commands.retain(|ours| site.iter().all(|theirs| theirs.command != ours.command));
        self.commands.extend(site.into_iter().map(CommandRule::with_own_keys));
    }

    pub(super) fn command_names(&self) -> Vec<&str> {
        let mut names: Vec<&str> = Vec::new();
        for rule in &self.commands {
            if !names.contains(&rule.command.as_str()) {
                names.push(&rule.command);
            }
        }
        names
    }
}

impl CommandRule {
    fn with_own_keys(mut self) -> Self {
        for (_, key) in OWN_KEYS.into_iter().filter(|(command, _)| *command == self.command) {
            let value = match key {
                "access" => ValueRule::Text(Pattern::one_of(["ro", "rw"])),
                "missing" => ValueRule::Text(Pattern::one_of(["ok"])),
                _ => ValueRule::Any,
            };
            let key = Pattern::one_of([key]);
            self.arguments.push(ArgumentRule {
                key,
                value,
                required: false,
                needs_value: true,
                unique_within: None,
            });
        }
        self
    }

    pub(super) fn position(&self, key: &str) -> Option<usize> {
        self.arguments.iter().position(|rule| rule.key.matches(key))
    }
}

impl ArgumentRule {
    /// The key as a message names it.
    pub(super) fn label(&self) -> &str {
        match &self.key {
            Pattern::Other { written, .. } => written,
            Pattern::Binding => "DW_JOB_*, DW_PERSISTENT_*, DW_GLOBAL_*",
            other => other.words().next().unwrap_or("KEY"),
        }
    }
}

impl ValueRule {
    pub(super) fn accepts(&self, value: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Text(pattern) => pattern.matches(value),
            Self::List(patterns) => wrong_item(patterns, value).is_none(),
            Self::Integer { min, max } => value
                .parse()
                .is_ok_and(|n: i64| min.is_none_or(|min| n >= min) && max.is_none_or(|max| n <= max)),
            Self::Bool => value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false"),
        }
    }
}

pub enum WrongItem<'a> {
    Unknown(&'a str),
    Repeated(&'a str),
}

pub fn wrong_item<'a>(patterns: &[Pattern], list: &'a str) -> Option<WrongItem<'a>> {
    let mut seen = std::collections::HashSet::new();
    list.split(',').find_map(|item| {
        if !patterns.is_empty() && !patterns.iter().any(|pattern| pattern.matches(item)) {
            return Some(WrongItem::Unknown(item));
        }
        (!seen.insert(item)).then_some(WrongItem::Repeated(item))
    })
}
