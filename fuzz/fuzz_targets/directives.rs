//! Any text, read in every way that a job can carry it, is accepted or refused in good order.
#![no_main]

use libfuzzer_sys::fuzz_target;
use warren::internals::directive::{Directive, MOST_DIRECTIVES, Rules, Source, script_warnings};

fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let rules = Rules {
        presets: [("small".into(), vec!["#DW jobdw type=xfs capacity=1GB name=small".into()])].into(),
        global_roots: Some(vec!["/lus/global".into()]),
        ..Rules::default()
    };
    assert!(script_warnings(&text).iter().all(|warning| is_one_safe_line(warning)));
    let of_jobs = [Source::of_job(Some(&text), &[]), Source::of_job(None, std::slice::from_ref(&text))];
    for source in of_jobs.into_iter().flatten().chain([Source::of_script(&text), Source::of_attribute(&text)])
    {
        let stored = serde_json::to_string(&source).expect("a source is plain data");
        assert_eq!(serde_json::from_str::<Source>(&stored).ok().as_ref(), Some(&source));
        match rules.validate(&source) {
            Ok(directives) => assert_stable(&rules, &directives),
            Err(refusal) => {
                let brief = refusal.brief();
                assert!(brief.len() <= 150 && is_one_safe_line(&brief));
                assert!(refusal.to_string().split('\n').all(is_one_safe_line));
            }
        }
    }
});

/// What is accepted means the same when it is stored and read back, or submitted again.
fn assert_stable(rules: &Rules, directives: &[Directive]) {
    assert!(directives.len() <= MOST_DIRECTIVES);
    for directive in directives {
        assert!(is_one_safe_line(directive.text()));
        assert_eq!(directive.text().parse().as_ref(), Ok(directive));
    }
    let script = directives.iter().map(Directive::text).collect::<Vec<_>>().join("\n");
    assert_eq!(rules.validate(&Source::of_script(&script)).as_deref(), Ok(directives));
}

fn is_one_safe_line(text: &str) -> bool {
    !text.contains(char::is_control)
}
