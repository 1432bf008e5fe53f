//! The examples in the manual, for tests to run.

use std::path::Path;

/// A page's fenced blocks in one language, without the indentation of any list that they are in.
pub fn examples(page: &str, language: &str) -> Vec<String> {
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let unindented = |block: &str| {
        let (lines, indentation) = block.rsplit_once('\n').unwrap();
        lines.lines().map(|line| format!("{}\n", line.strip_prefix(indentation).unwrap_or(line))).collect()
    };
    let blocks = page.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).map(unindented).collect()
}
