//! The rules of several nodes for a string, as one schema for the grammar.

use serde_json::{Value, json};

use super::graph::{Count, Node};
use super::simplify::{Simplifier, with_count};
use crate::Result;

/// How many patterns the grammar is asked to intersect. The work can grow as the product of their sizes.
const MOST_PATTERNS: usize = 8;

pub(super) fn merge(simplifier: &mut Simplifier<'_>, nodes: &[&Node]) -> Result<Value> {
    let all = || nodes.iter().map(|node| &node.string);
    let length = Count::common(all().map(|rules| rules.length));
    let format = all().find_map(|rules| rules.format);
    let own = all().flat_map(|rules| &rules.patterns).map(|&id| &simplifier.graph.patterns[id]);
    let patterns: Vec<&str> = own.clone().flat_map(|it| &it.for_grammar).map(String::as_str).collect();
    simplifier.relaxed |= own.into_iter().any(|pattern| !pattern.is_regular) || patterns.len() > MOST_PATTERNS;
    let patterns = &patterns[..patterns.len().min(MOST_PATTERNS)];

    let plain = string(length, None, &[]);
    if plain == false || (patterns.is_empty() && format.is_none()) {
        return Ok(plain);
    }
    // Where llguidance cannot hold all the rules together, it gets those that say the most.
    let (any_length, first) = (Count::default(), &patterns[..patterns.len().min(1)]);
    for (length, format, patterns) in [
        (length, format, patterns),
        (any_length, format, patterns),
        (any_length, None, first),
        (any_length, format, &[]),
    ] {
        let schema = string(length, format, patterns);
        if (format.is_some() || !patterns.is_empty()) && simplifier.grammar_holds(&schema)? {
            // The longest of llguidance's own patterns for a format has about a kilobyte.
            let bytes = patterns.concat().len() + format.map_or(0, |_| 1000);
            return simplifier.costly_leaf(schema, bytes);
        }
        simplifier.relaxed = true;
    }
    Ok(plain)
}

fn string(length: Count, format: Option<&str>, patterns: &[&str]) -> Value {
    let mut schema = json!({ "type": "string" });
    if let Some(format) = format {
        schema["format"] = format.into();
    }
    match patterns {
        [] => {}
        [only] => schema["pattern"] = (*only).into(),
        _ => schema["allOf"] = patterns.iter().map(|pattern| json!({ "type": "string", "pattern": pattern })).collect(),
    }
    with_count(schema, length, ["minLength", "maxLength"])
}
