//! Slurm's own settings, from the controller or from `slurm.conf`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::command::{CommandError, number, run};
use crate::model::Moment;

/// The second is where slurmd keeps its copy on a configless cluster.
pub fn local_file() -> Option<PathBuf> {
    let usual = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"].map(PathBuf::from);
    std::env::var_os("SLURM_CONF").map(PathBuf::from).or_else(|| usual.into_iter().find(|path| path.exists()))
}

/// SlurmUser, if this host has a `slurm.conf`.
pub fn slurm_user() -> Option<u32> {
    SlurmConf::parse(&with_includes(&local_file()?, 0)?).slurm_user()
}

/// Keys are in lower case.
#[derive(Debug, Default)]
pub(super) struct SlurmConf(BTreeMap<String, String>);

impl SlurmConf {
    /// From lines of `Key = value`, or of any number of `Key=value`.
    pub fn parse(text: &str) -> Self {
        let text = text.replace(" =", "=").replace("= ", "=");
        let mut settings = BTreeMap::new();
        for line in text.lines().filter_map(|line| line.split('#').next()) {
            let line = line.split_once('=').map(|(key, rest)| format!("{}={}", key.trim(), rest.trim()));
            let pairs =
                line.iter().flat_map(|line| line.split_whitespace()).filter_map(|word| word.split_once('='));
            settings
                .extend(pairs.map(|(key, value)| (key.to_lowercase(), value.trim_matches('"').to_owned())));
        }
        Self(settings)
    }

    /// What the running slurmctld goes by, with its burst buffer plugin's settings.
    pub fn from_controller() -> Result<Self, CommandError> {
        Ok(Self::parse(&(run("scontrol", &["show", "config"])? + &run("scontrol", &["show", "burst"])?)))
    }

    /// Costs slurmctld nothing, unless the file or one that it includes cannot be read.
    pub fn for_a_command() -> Result<Self, CommandError> {
        let text = local_file().and_then(|path| with_includes(&path, 0));
        Ok(Self::parse(&text.map_or_else(|| run("scontrol", &["show", "config"]), Ok)?))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(&key.to_lowercase()).map(String::as_str).filter(|value| *value != "(null)")
    }

    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).into_iter().flat_map(|list| list.split(','))
    }

    pub fn uses_munge(&self) -> bool {
        self.get("AuthType").is_none_or(|plugin| plugin.ends_with("munge"))
    }

    pub fn munge_socket(&self) -> Option<&str> {
        let bare = || self.get("AuthInfo").filter(|info| !info.contains('='));
        self.list("AuthInfo").find_map(|option| option.strip_prefix("socket=")).or_else(bare)
    }

    /// The controller writes `slurm(64030)`, and the file has a name or a number.
    pub fn slurm_user(&self) -> Option<u32> {
        let user = self.get("SlurmUser").unwrap_or("0");
        let by_name = || Some(nix::unistd::User::from_name(user).ok()??.uid.into());
        user.trim_end_matches(')').rsplit('(').next().and_then(number).or_else(by_name)
    }

    pub fn hides_jobs(&self) -> bool {
        self.list("PrivateData").any(|kind| kind == "jobs")
    }

    /// When slurmctld started.
    pub fn boot_time(&self) -> Option<Moment> {
        Some(Moment(self.get("BOOT_TIME")?.parse::<u64>().ok()? * 1000))
    }

    /// The priority that a job gains in so long a wait, unless Slurm counts a parked job's wait by itself or the
    /// site has its own use for SiteFactor.
    pub fn age_priority(&self, waited: Duration) -> Option<u32> {
        let is_ours = self.get("PrioritySiteFactorPlugin").is_none_or(|plugin| plugin.ends_with("none"));
        let is_counted = self.list("PriorityFlags").any(|flag| flag == "ACCRUE_ALWAYS");
        let weight =
            number(self.get("PriorityWeightAge")?).filter(|weight| *weight > 0 && is_ours && !is_counted)?;
        let parts = self.get("PriorityMaxAge")?.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
        let longest: f64 =
            parts.map(|(part, unit)| Some(f64::from(number(part)?) * f64::from(unit))).sum::<Option<_>>()?;
        Some((f64::from(weight) * (waited.as_secs_f64() / longest).min(1.0)).min(2e9) as u32)
    }

    /// Its year and month.
    pub fn release(&self) -> Option<(u32, u32)> {
        let mut parts = self.get("SLURM_VERSION")?.split('.').map(number);
        parts.next()?.zip(parts.next()?)
    }
}

fn with_includes(path: &Path, depth: u32) -> Option<String> {
    const DEEPEST: u32 = 8;
    let text = std::fs::read_to_string(path).ok().filter(|_| depth < DEEPEST)?;
    let expand = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [word, file, ..] if word.eq_ignore_ascii_case("include") => {
            with_includes(&path.parent()?.join(file), depth + 1)
        }
        _ => Some(format!("{line}\n")),
    };
    text.lines().map(expand).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_priority_is_slurms_own_formula_unless_slurm_counts_it() {
        let gained = |more: &str, days: u64| {
            let conf =
                SlurmConf::parse(&format!("PriorityWeightAge = 1000\nPriorityMaxAge = 4-00:00:00\n{more}"));
            conf.age_priority(Duration::from_secs(days * 86_400))
        };
        assert_eq!(
            [gained("", 1), gained("", 9), gained("PriorityFlags = ACCRUE_ALWAYS", 1)],
            [Some(250), Some(1000), None]
        );
    }

    #[test]
    fn a_file_as_people_write_it_reads_like_the_controllers_listing() {
        let directory = tempfile::tempdir().unwrap();
        let main = "#AuthType=auth/none\r\nslurmuser = 64030 # ours\r\nInclude auth.conf\r\n";
        std::fs::write(directory.path().join("slurm.conf"), main).unwrap();
        assert_eq!(with_includes(&directory.path().join("slurm.conf"), 0), None);
        std::fs::write(directory.path().join("auth.conf"), "AuthInfo=ttl=60,socket=/run/m\n").unwrap();
        let file = with_includes(&directory.path().join("slurm.conf"), 0).unwrap();
        let shown = "AuthInfo      = ttl=60,socket=/run/m\nAuthType      = auth/munge\nSlurmUser     = slurm(64030)\n";
        for conf in [&file, shown].map(SlurmConf::parse) {
            assert_eq!(
                (conf.uses_munge(), conf.munge_socket(), conf.slurm_user()),
                (true, Some("/run/m"), Some(64030))
            );
        }
    }
}
