//! `warren generate`: man pages and shell completions, for packaging.

use std::path::PathBuf;
use std::process::ExitCode;

use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// The `share` directory to fill
    share: PathBuf,
}

pub fn run(Args { share }: Args, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    let directory = |name: &str| std::fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(command.clone(), directory("man/man1")?)?;
    let directories = [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/site-functions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ];
    for (shell, name) in directories {
        clap_complete::generate_to(shell, &mut command, "warren", directory(name)?)?;
    }
    Ok(ExitCode::SUCCESS)
}
