//! A job's `--constraint`. Pure.

use std::mem;

use crate::model::{Filter, TooDeep};

/// A `--constraint`, read left to right as Slurm reads it, for a job of at most so many `nodes`. One that would
/// take long to match is left to Slurm.
pub(super) fn parse(expression: &str, nodes: u32) -> Result<Filter, TooDeep> {
    const MOST_OPERATORS: usize = 256;
    let (filter, _) = sequence(&mut &*expression, Filter::MOST_LEVELS, nodes)?;
    let is_left = expression.matches(['&', '|', ',']).count() > MOST_OPERATORS;
    Ok(if is_left { Filter::default() } else { filter })
}

/// With its depth, to which each bracket and each change of operator adds a level.
fn sequence(rest: &mut &str, most_levels: usize, nodes: u32) -> Result<(Filter, usize), TooDeep> {
    let below = most_levels.checked_sub(1).ok_or(TooDeep)?;
    let (first, mut depth) = operand(rest, below, nodes)?;
    let (mut terms, mut is_any) = (vec![first], false);
    let join = |is_any, terms| if is_any { Filter::Any(terms) } else { Filter::All(terms) };
    while let Some(tail) = rest.strip_prefix(['&', ',', '|']) {
        let continues_any = mem::replace(rest, tail).starts_with('|');
        if terms.len() > 1 && continues_any != is_any {
            (terms, depth) = (vec![join(is_any, terms)], depth + 1);
        }
        let (term, levels) = operand(rest, below, nodes)?;
        terms.push(term);
        (is_any, depth) = (continues_any, depth.max(levels));
        if depth > below {
            return Err(TooDeep);
        }
    }
    *rest = rest.strip_prefix([')', ']']).unwrap_or(rest);
    Ok((join(is_any, terms), depth + 1))
}

fn operand(rest: &mut &str, most_levels: usize, nodes: u32) -> Result<(Filter, usize), TooDeep> {
    let word = |rest: &mut &str| {
        let (word, tail) = rest.split_at(rest.find(['&', '|', ',', ')', ']', '*']).unwrap_or(rest.len()));
        *rest = tail;
        word.to_owned()
    };
    let (filter, depth) = match rest.strip_prefix(['(', '[']) {
        Some(inner) => {
            *rest = inner;
            sequence(rest, most_levels, nodes)?
        }
        None => (Filter::Feature(word(rest)), 0),
    };
    let Some(count) = rest.strip_prefix('*') else { return Ok((filter, depth)) };
    *rest = count;
    Ok(match word(rest).parse() {
        Ok(count) if count >= nodes => (filter, depth),
        Ok(count) if depth < most_levels => (Filter::Counted(count, filter.into()), depth + 1),
        _ => (Filter::default(), 1),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cluster, Node, NodeState};

    #[test]
    fn a_constraint_selects_what_slurm_would() {
        let node = |(name, features): (&str, &str)| Node {
            name: name.into(),
            cores: 1,
            gpus: 0,
            resources: Default::default(),
            features: features.split(' ').map(String::from).collect(),
            state: NodeState::Up,
        };
        let cluster =
            Cluster::from([("c0", "a"), ("c1", "a b"), ("c2", "b c"), ("c3", "c")].map(node).to_vec());
        let selected = |expression| cluster.matching(&parse(expression, 3).unwrap()).to_string();
        assert_eq!(
            ["a&b", "a|c", "b&(a|c)", "[a|b]&c", "a*2", "a*3", "[(a&b)*3&c*1]"].map(selected),
            ["1", "0-3", "1-2", "2", "0-3", "0-1", "1"]
        );
    }

    #[test]
    fn only_brackets_and_changes_of_operator_count_towards_the_limit_on_depth() {
        let alternating = |operators| format!("a{}", &"&a|a".repeat(operators)[..2 * operators]);
        let bracketed = |levels| format!("{}a{}", "(".repeat(levels - 1), ")".repeat(levels - 1));
        for nested in [alternating, bracketed] {
            assert_eq!(
                [32, 33, 64, 100_000].map(|levels| parse(&nested(levels), 1).is_ok()),
                [true, false, false, false]
            );
        }
        assert!(matches!(parse(&["(a&b)"; 100].join("|"), 1), Ok(Filter::Any(terms)) if terms.len() == 100));
    }
}
