//! The shape of the source: no module's parts import one another in a circle.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// Such as `["backend", "local", "store"]`. The crate's root is empty.
type ModulePath = Vec<String>;

/// The paths that a file names, outside its comments, texts and tests.
#[derive(Default)]
struct Module {
    imports: Vec<String>,
    re_exports: Vec<String>,
    /// Every name and path outside the `use` and `mod` declarations.
    mentions: BTreeSet<String>,
}

impl Module {
    fn parse(source: &str) -> Self {
        static NOT_CODE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r##"//.*|r#"(?s:.*?)"#|'\\?"'|"(?s:[^"\\]|\\.)*""##).unwrap());
        let code = NOT_CODE.replace_all(source.split("#[cfg(test)]").next().unwrap(), "").replace('}', " } ");
        let code = code.replace(';', " ; ");
        let mut tokens =
            code.split(|c: char| !c.is_alphanumeric() && !"_:;}".contains(c)).filter(|it| !it.is_empty());
        let (mut module, mut recent) = (Self::default(), ["", ""]);
        while let Some(token) = tokens.next() {
            match token {
                "mod" => drop(tokens.next()),
                "use" if recent.contains(&"pub") => module.re_exports.extend(use_tree(&mut tokens)),
                "use" => module.imports.extend(use_tree(&mut tokens)),
                _ => drop(module.mentions.insert(token.trim_end_matches(':').into())),
            }
            recent = if ["mod", "use"].contains(&token) { ["", ""] } else { [recent[1], token] };
        }
        module
    }
}

/// The paths in one `use` declaration.
fn use_tree<'a>(tokens: &mut impl Iterator<Item = &'a str>) -> Vec<String> {
    let (mut paths, mut prefixes) = (Vec::new(), Vec::new());
    for token in tokens.take_while(|token| *token != ";") {
        match token {
            "}" => drop(prefixes.pop()),
            _ if token.ends_with("::") => prefixes.push(token),
            _ => paths.push((prefixes.concat() + token).replace("::self", "")),
        }
    }
    paths
}

struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn of(files: impl IntoIterator<Item = (String, String)>) -> Self {
        let module = |(file, source): (String, String)| {
            let parts = file.strip_suffix(".rs").unwrap().split('/');
            (
                parts.filter(|part| !["mod", "lib"].contains(part)).map(String::from).collect(),
                Module::parse(&source),
            )
        };
        Self(files.into_iter().map(module).collect())
    }

    /// A path as written in `module`, from the crate's root. `None` if it leads elsewhere.
    fn absolute(&self, module: &[String], written: &str) -> Option<ModulePath> {
        let parts: Vec<String> = written.split("::").map(String::from).collect();
        let up = parts.iter().take_while(|part| *part == "super").count();
        match parts[0].as_str() {
            "crate" => Some(parts[1..].to_vec()),
            "self" => Some([module, &parts[1..]].concat()),
            "super" => Some([&module[..module.len().checked_sub(up)?], &parts[up..]].concat()),
            _ => self.0.contains_key(&[module, &parts[..1]].concat()).then(|| [module, &parts].concat()),
        }
    }

    /// The module that defines an item, through any re-exports.
    fn definition(&self, item: &[String]) -> ModulePath {
        let length = (0..=item.len()).rfind(|length| self.0.contains_key(&item[..*length])).unwrap();
        let (module, name) = (&item[..length], item.get(length));
        let Module { imports, re_exports, .. } = &self.0[module];
        let mut imported = imports.iter().chain(re_exports).filter_map(|path| self.absolute(module, path));
        imported.find(|path| path.last() == name).map_or(module.to_vec(), |path| self.definition(&path))
    }

    /// A re-export counts only if the module also uses the name itself.
    fn dependencies(&self, module: &[String]) -> BTreeSet<ModulePath> {
        let Module { imports, re_exports, mentions } = &self.0[module];
        let is_used =
            |path: &&String| mentions.iter().any(|it| it.split("::").next() == path.rsplit("::").next());
        let inline = mentions.iter().filter(|path| path.contains("::"));
        let paths = imports.iter().chain(re_exports.iter().filter(is_used)).chain(inline);
        paths.filter_map(|path| self.absolute(module, path)).map(|item| self.definition(&item)).collect()
    }

    /// Every import that lies on a cycle among the parts of one module, where `mod` is the module's own file.
    fn cyclic_imports(&self) -> Vec<String> {
        let mut edges = BTreeSet::new();
        for from in self.0.keys() {
            for to in self.dependencies(from).iter().filter(|to| *to != from) {
                let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
                let part = |path: &[String]| {
                    [&path[..shared], &[path.get(shared).cloned().unwrap_or("mod".into())]].concat().join("/")
                };
                edges.insert((part(from), part(to)));
            }
        }
        let leads_to = |start: &String, goal: &String| {
            let (mut seen, mut frontier) = (BTreeSet::new(), vec![start]);
            while let Some(here) = frontier.pop() {
                let next = edges.iter().filter(|(from, _)| from == here).map(|(_, to)| to);
                frontier.extend(next.filter(|to| seen.insert(*to)));
            }
            seen.contains(goal)
        };
        edges
            .iter()
            .filter(|(from, to)| leads_to(to, from))
            .map(|(from, to)| format!("{from} -> {to}"))
            .collect()
    }
}

/// Each Rust file below `root`, by its path from there.
fn sources(root: &Path) -> Vec<(String, String)> {
    let (mut files, mut directories) = (Vec::new(), vec![root.to_owned()]);
    while let Some(directory) = directories.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                directories.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let name = path.strip_prefix(root).unwrap().to_str().unwrap();
                files.push((name.into(), fs::read_to_string(&path).unwrap()));
            }
        }
    }
    files
}

fn production() -> Crate {
    Crate::of(sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")))
}

#[test]
fn no_module_has_an_import_cycle() {
    let cyclic = production().cyclic_imports();
    assert!(cyclic.is_empty(), "move what these files share into one of its own:\n{}", cyclic.join("\n"));
}

#[test]
fn a_cycle_is_found_through_a_re_export_an_inline_path_and_a_modules_own_file() {
    let cycles = |own: &str, a: &str, b: &str| {
        let files = [("lib.rs", "mod m;"), ("m/mod.rs", own), ("m/a.rs", a), ("m/b.rs", b)];
        Crate::of(files.map(|(name, text)| (name.into(), text.into()))).cyclic_imports()
    };
    let (exports, both_ways) = ("pub use a::A; pub use b::{self, B};", ["m/a -> m/b", "m/b -> m/a"]);
    assert_eq!(cycles(exports, "use super::B;", "// super::A\nconst A: &str = \"super::A\";"), [""; 0]);
    assert_eq!(cycles(exports, "use super::B;", "use crate::m::{a::{self, A}};"), both_ways);
    assert_eq!(cycles(exports, "use super::b;", "fn f() { super::a::f() }"), both_ways);
    assert_eq!(cycles("pub use a::A; struct Own;", "use super::Own;", ""), [""; 0]);
    assert_eq!(
        cycles("pub use a::A; struct Own(A);", "use super::Own;", ""),
        ["m/a -> m/mod", "m/mod -> m/a"]
    );
}
