//! The site's rules for directives, and the `ruleset` file: DWS's DWDirectiveRule objects, in YAML.

use serde::Deserialize;

use super::{BackendKind, Config, ConfigError, Preset, read_text};
use crate::directive::{ArgumentRule, CommandRule, Pattern, Rules, ValueRule};

impl Config {
    /// Reads the `ruleset` file, if there is one.
    pub fn rules(&self) -> Result<Rules, ConfigError> {
        let texts = |preset: &Preset| match preset {
            Preset::One(text) => vec![text.clone()],
            Preset::Several(texts) => texts.clone(),
        };
        let roots = self.global_roots.as_ref();
        let mut rules = Rules {
            presets: self.presets.iter().map(|(name, preset)| (name.clone(), texts(preset))).collect(),
            global_roots: roots.map(|roots| roots.iter().map(|root| root.display().to_string()).collect()),
            ..match self.backend {
                BackendKind::Dws => Rules::default(),
                BackendKind::Local | BackendKind::Nodes => Rules::without_dws(self.pool_summaries()),
            }
        };
        if let Some(path) = &self.ruleset {
            rules.adopt(
                parse_ruleset(&read_text(path)?).map_err(|error| ConfigError::malformed(path, error))?,
            );
        }
        Ok(rules)
    }
}

#[derive(Debug, thiserror::Error)]
enum RulesetError {
    #[error("not a DWDirectiveRule: {0}")]
    Yaml(#[from] serde_yaml_ng::Error),
    #[error("there are no rules in it; save the output of `kubectl get dwdirectiverules -A -o yaml`")]
    Empty,
    #[error("in the rules for {0}: {1}")]
    Pattern(String, regex::Error),
}

fn parse_ruleset(yaml: &str) -> Result<Vec<CommandRule>, RulesetError> {
    let mut specs = Vec::new();
    for document in serde_yaml_ng::Deserializer::from_str(yaml) {
        let Object { spec, items } = Option::<Object>::deserialize(document)?.unwrap_or_default();
        specs.extend(spec.into_iter().chain(items.into_iter().flat_map(|item| item.spec)));
    }
    if specs.is_empty() {
        return Err(RulesetError::Empty);
    }
    specs.into_iter().map(Spec::compile).collect()
}

/// A DWDirectiveRule, or the list of them that `kubectl get` prints.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    spec: Vec<Spec>,
    items: Vec<Object>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    command: String,
    rule_defs: Vec<Definition>,
}

/// An empty text and a zero mean "unset", as they do to DWS.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Definition {
    key: String,
    #[serde(rename = "type")]
    kind: Kind,
    #[serde(default)]
    pattern: String,
    #[serde(default)]
    patterns: Vec<String>,
    #[serde(default)]
    min: i64,
    #[serde(default)]
    max: i64,
    #[serde(default)]
    is_required: bool,
    #[serde(default)]
    is_value_required: bool,
    #[serde(default)]
    unique_within: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    String,
    ListOfString,
    Integer,
    Bool,
}

impl Spec {
    fn compile(self) -> Result<CommandRule, RulesetError> {
        let arguments: Result<_, _> = self.rule_defs.into_iter().map(Definition::compile).collect();
        let arguments = arguments.map_err(|error| RulesetError::Pattern(self.command.clone(), error))?;
        Ok(CommandRule { command: self.command, arguments })
    }
}

impl Definition {
    fn compile(self) -> Result<ArgumentRule, regex::Error> {
        let bound = |bound: i64| (bound != 0).then_some(bound);
        let value = match self.kind {
            Kind::String | Kind::Bool if self.pattern.is_empty() => ValueRule::Any,
            Kind::String => ValueRule::Text(Pattern::new(&self.pattern)?),
            Kind::Bool => ValueRule::Bool,
            Kind::Integer => ValueRule::Integer { min: bound(self.min), max: bound(self.max) },
            Kind::ListOfString => ValueRule::List(
                self.patterns.iter().map(|pattern| Pattern::new(pattern)).collect::<Result<_, _>>()?,
            ),
        };
        Ok(ArgumentRule {
            key: Pattern::new(&self.key)?,
            value,
            required: self.is_required,
            needs_value: self.is_value_required,
            unique_within: Some(self.unique_within).filter(|scope| !scope.is_empty()),
        })
    }
}
