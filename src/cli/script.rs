//! The directives that a subcommand is asked about: `(SCRIPT | - | --dw TEXT)`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::directive::{Source, printable};

/// The most that Slurm can be configured to accept.
const LONGEST_SCRIPT: u64 = 512 << 20;

#[derive(clap::Args)]
#[group(id = "directives", required = true, multiple = false)]
pub struct ScriptArgs {
    /// A batch script, or - for standard input
    script: Option<PathBuf>,
    /// Directives or a preset, as given to Flux's -S dw= or Slurm's --bb
    #[arg(long, value_name = "TEXT")]
    dw: Option<OsString>,
}

pub struct Script {
    /// What messages call it.
    pub name: String,
    pub text: String,
    /// Empty if the script has nothing to do with Warren.
    pub source: Source,
    is_attribute: bool,
}

impl Script {
    /// Empty for `--dw`, which has no commands and no scheduler's options.
    pub fn body(&self) -> &str {
        if self.is_attribute { "" } else { &self.text }
    }
}

impl ScriptArgs {
    pub fn read(&self) -> anyhow::Result<Script> {
        let Some(path) = &self.script else {
            let text = self.dw.as_deref().unwrap_or_default().to_string_lossy().into_owned();
            return Ok(Script {
                name: "--dw".into(),
                source: Source::of_attribute(&text),
                text,
                is_attribute: true,
            });
        };
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "<stdin>".into() } else { printable(&path.to_string_lossy()) };
        let text = if is_stdin { read_text(io::stdin()) } else { File::open(path).and_then(read_text) };
        let text = text.with_context(|| format!("cannot read {name}"))?;
        Ok(Script { name, source: Source::of_script(&text), text, is_attribute: false })
    }
}

fn read_text(input: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if input.take(LONGEST_SCRIPT + 1).read_to_end(&mut bytes)? as u64 > LONGEST_SCRIPT {
        return Err(io::Error::other("it is over 512 MiB, which is too long for a batch script"));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
