//! What `warren check` and submission say of a script. Each follows the lines that earn it.

use warren::internals::config::Config;
use warren::internals::directive::{Accepted, Source};

use crate::Section;

const POOLS: &str = "backend = 'nodes'\npools.nvme = { kind = 'disk', nodes = 'n[0-3]', path = '/d' }";
const SECOND_POOL: &str = "pools.sata = { kind = 'disk', nodes = 'n[4-7]', path = '/d' }";

/// `|` separates a script's lines, `J` is a volume, and a script with an array option is an array.
fn said(site: &str, scripts: &[&str]) -> Vec<String> {
    let table =
        format!("global_roots = ['/home']\npresets.small = 'jobdw type=xfs capacity=1GB name=small'\n{site}");
    let rules = Config::from_table(table.parse::<toml::Table>().unwrap()).unwrap().rules().unwrap();
    let judge = |written: &&str| {
        let script = &written.replace("J|", "#DW jobdw type=xfs capacity=1GiB name=work|").replace('|', "\n");
        let review = rules.review(&Source::of_script(script));
        let mut diagnostics = review.diagnostics.clone();
        if let Ok((directives, _)) = &review.accept() {
            let is_array = script.contains("--array");
            diagnostics.extend(Accepted { script, directives, inherited: &[], is_array }.cautions());
        }
        assert!(!diagnostics.is_empty(), "nothing is said of {written}");
        diagnostics.iter().fold(format!("> {written}"), |text, diagnostic| format!("{text}\n  {diagnostic}"))
    };
    scripts.iter().map(judge).collect()
}

pub fn sections() -> Vec<Section> {
    let refused = [
        "#DWjobdw type=xfs capacity=1GiB name=work",
        "#dw persistentdw name=data",
        "#Flux: -S dw=small",
        "#DW",
        "#DW type=xfs capacity=1GiB name=work",
        "#DW jobwd type=xfs capacity=1GiB name=work",
        "#DW frobnicate",
        "#DW create_persistent type=xfs capacity=1GiB name=data lifetime=30",
        "#DW persistentdw name=data access=ro|#DW copy_in source=/home/in destination=$DW_PERSISTENT_data",
        "J|#DW copy_out source=$DW_JOB_work/%n destination=/home/%q",
        "J|#DW copy_in source=/home/my input destination=$DW_JOB_work",
        "#DW warren_kept workflow=bb7 name=work",
        "#DW jobdw",
        "#DW jobdw type=ext4 capacity=2.5TiB name=My_Work",
        "#DW jobdw type=xfs size=10G name=work colour=red",
        "#DW jobdw type=xfs capacity=10 GiB name = work",
        "#DW jobdw type=xfs capacity=${N}GiB name=work # scratch",
        "#DW jobdw type=xfs capacity=0GiB name=work name=other",
        "#DW jobdw type=xfs capacity=8388608TiB name=work \\",
        "#DW jobdw type=xfs capacity=1\u{200b}GiB name=work",
        "#DW jobdw type=shared capacity=1GiB name=work",
        "#DW jobdw type=xfs capacity=1GiB name=work profile=fast",
        "J|J|true",
        "#DW persistentdw name=data|#DW persistentdw name=data",
        "#DW create_persistent type=xfs name=data-",
        "J|#DW destroy_persistent name=data",
        "J|#DW copy_in source=input destination=$DW_JOB_wrok",
        "J|#DW copy_in source=~/input destination=${DW_JOB_work}/in",
        "J|#DW copy_in source=/etc/passwd destination=$DW_JOB_work/../x",
        "J|#DW copy_in source=$DW_JOB_work destination=/home/out",
        "J|#DW copy_out source=/home/a destination=/home/b",
        "#DW copy_out source=$DW_PERSISTENT_data destination=",
        "#DW jobdw type=raw capacity=1GiB name=disk|#DW copy_in source=/home/a destination=$DW_JOB_disk",
        "#DW jobdw type=scratch access_mode=private capacity=1TB pool=wlm_pool",
        "J|#DW stage_in type=directory source=/home/in destination=$DW_JOB_STRIPED/in",
        "J|#DW copy_in type=list source=/home/list destination=$DW_JOB_work",
        "#DW swap 10GiB",
        "#FLUX: -S dw=smal",
        "#FLUX: -S dw=#DW jobdw",
        "#FLUX: -S dw=3",
        "#FLUX: -S dw=\"#DW jobdw",
        "#FLUX: -S dw='''|#FLUX: #DW jobdw",
        "#FLUX: -N1|#flux: -S dw=small",
        "#FLUX: -N1|date|#FLUX: -S dw=small",
    ];
    let doubtful = [
        "J|#DW copy_out source=$DW_JOB_work/*.h5 destination=/home/$USER/",
        "J|#DW copy_out source=$DW_JOB_work/a destination=$DW_JOB_work/b",
        "#SBATCH --array=1-9|J|#DW copy_out source=$DW_JOB_work/ destination=/home/out",
        "J|cd $DW_JOB_STRIPED $DW_PERSISTENT_data $DW_SCRATCH",
        "#DW create_persistent type=xfs capacity=1GiB name=data|cd $DW_PERSISTENT_data",
        "cd $DW_JOB_work",
        "date|J|true",
        "#FLUX: -S dw=small|#FLUX: -S dw=small|#FLUX: #DW persistentdw name=data",
        "#SBATCH --bbf=storage.conf",
    ];
    let between_volumes = [
        "J|#DW jobdw type=lustre capacity=1TB name=wide|#DW copy_in source=$DW_JOB_wide destination=$DW_JOB_work",
        "J|#DW jobdw type=lustre capacity=1TB name=wide|#DW copy_out source=$DW_JOB_work destination=$DW_JOB_wide",
        "J|#DW jobdw type=lustre capacity=1TB name=wide|#DW copy_in source=$DW_JOB_work destination=$DW_JOB_wide",
        "J|#DW jobdw type=xfs capacity=1TB name=more|#DW copy_in source=$DW_JOB_work destination=$DW_JOB_more",
    ];
    let on_dws = [
        between_volumes[3],
        "J|#DW copy_in source=/home/$USER destination=$DW_JOB_work",
        "J|#DW container name=aa profile=bb DW_JOB_st=work|#DW container name=cc profile=bb DW_JOB_st=none",
        "#DW persistentdw name=data requires=copy-offload",
    ];
    vec![
        Section::new("A script is refused", said(POOLS, &refused)),
        Section::new("A script is accepted with warnings", said(POOLS, &doubtful)),
        Section::new("A site has several pools", said(&format!("{POOLS}\n{SECOND_POOL}"), &["J|true"])),
        Section::new("A copy between two volumes", said("backend = 'local'", &between_volumes)),
        Section::new("A script is refused or warned of", said("", &on_dws)).with_rabbits(),
    ]
}
