//! The name of a batch job's output file, from the pattern that `squeue` shows. Pure.

use std::path::Path;

use crate::directive::Symbols;
use crate::model::OutputFile;

/// `None` if the pattern has a symbol that is known only at the launch, such as a step's.
pub(super) fn path(pattern: &str, symbols: &Symbols) -> Option<String> {
    // Slurm 22.05 shows an array's default as if it were a plain job's.
    let default = format!("slurm-{}.out", symbols.job);
    let pattern = match pattern.strip_suffix(&default).filter(|_| symbols.task.is_some()) {
        Some(directory) => &format!("{directory}slurm-%A_%a.out"),
        None => pattern,
    };
    let (mut path, mut rest) =
        (String::new(), Some(pattern).filter(|it| !it.is_empty() && !it.contains('\\'))?);
    while let Some((text, symbol)) = rest.split_once('%') {
        let (width, symbol) = symbol.split_at(symbol.find(|c: char| !c.is_ascii_digit())?);
        let (letter, width) = (symbol.chars().next()?, width.parse().unwrap_or(0).min(10));
        let value = symbols.expand(&format!("%{letter}")).concat();
        path += &match letter {
            'j' | 'A' | 'a' | 'b' => format!("{text}{value:0>width$}"),
            'x' => format!("{text}{}", symbols.name),
            'N' => format!("{text}{}", OutputFile::FIRST_NODE),
            'u' | '%' => format!("{text}{value}"),
            _ => return None,
        };
        rest = &symbol[1..];
    }
    Some(Path::new(&symbols.directory).join(path + rest).display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_gives_the_name_that_slurm_gives_or_none() {
        let symbols = Symbols {
            job: "9".into(),
            task: Some((7, 2)),
            name: "fit".into(),
            directory: "/w".into(),
            user: "ann".into(),
        };
        let path = |pattern| path(pattern, &symbols);
        assert_eq!(path("%x-%4j.%u%%").as_deref(), Some("/w/fit-0009.ann%"));
        assert_eq!(
            [path("/w/slurm-9.out"), path("slurm-%A_%a.out")].map(Option::unwrap),
            ["/w/slurm-7_2.out"; 2]
        );
        assert_eq!(["", "%s.out", "%", "%é", r"a\%j"].map(path), [const { None }; 5]);
    }
}
