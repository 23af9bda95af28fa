//! The rules of several nodes for an object, as one schema for the grammar.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::graph::{Count, Node, NodeId, ObjectRules, PatternId, Types};
use super::past_limit;
use super::simplify::{Simplifier, with_count};
use crate::Result;

/// llguidance's work on an object grows with the square of this.
const MOST_PROPERTIES: usize = 1000;
/// The same holds for the patterns of names, each pair of which it intersects.
const MOST_NAME_PATTERNS: usize = 8;
/// With more optional properties than this, "at least one" is left to the check, since it repeats them all for each.
const MOST_COUNTED_PROPERTIES: usize = 16;

/// What `propertyNames` says, as far as a grammar can hold it.
enum Names {
    Any,
    Listed(Vec<String>),
    Matching(String),
}

/// `forbidden` are names that the object may not have.
pub(super) fn merge(simplifier: &mut Simplifier<'_>, nodes: &[&Node], forbidden: &[&str]) -> Result<Value> {
    let all: Vec<&ObjectRules> = nodes.iter().map(|node| &node.object).collect();
    let name_rules: Vec<NodeId> = all.iter().filter_map(|rules| rules.names).collect();
    let allowed_names = allowed_names(simplifier, &name_rules)?;
    let listed = if let Names::Listed(listed) = &allowed_names { &listed[..] } else { &[] };

    simplifier.checker.spend(all.iter().map(|rules| rules.order.len() + rules.required.len()).sum())?;
    let required = distinct(all.iter().flat_map(|rules| &rules.required).map(String::as_str));
    let declared = all.iter().flat_map(|rules| &rules.order).chain(listed).map(String::as_str);
    let names = distinct(declared.chain(required.iter().copied()).chain(forbidden.iter().copied()));
    if names.len() > MOST_PROPERTIES {
        return Err(past_limit(MOST_PROPERTIES, "properties in one object"));
    }

    simplifier.checker.spend(names.len().pow(2) / 2)?;

    let mut properties = Map::new();
    for &name in &names {
        simplifier.count_parts(1, name.len())?;
        let (mut roots, mut is_allowed) = (Vec::new(), !forbidden.contains(&name));
        for rules in &all {
            roots.extend(simplifier.checker.property_nodes(rules, name)?);
        }
        for &id in &name_rules {
            is_allowed &= simplifier.checker.meets(id, &name.into())?;
        }
        properties.insert(name.into(), if is_allowed { simplifier.part(&roots)? } else { false.into() });
    }
    if required.iter().any(|&name| properties[name] == false) {
        return Ok(false.into());
    }
    let optional = properties.values().filter(|&schema| schema != false).count() - required.len();
    let (by_pattern, additional) = other_properties(simplifier, &all, &names, &allowed_names)?;
    let is_closed = by_pattern.is_empty() && additional == false;

    let mut size = Count::common(all.iter().map(|rules| rules.size));
    let most_possible = if is_closed { required.len() + optional } else { usize::MAX };
    if size.least.max(required.len()) > size.most.unwrap_or(usize::MAX).min(most_possible) {
        return Ok(false.into());
    }
    size.most = size.most.filter(|&most| most < most_possible);
    // Among optional properties that have names, llguidance can count only to one.
    let counts_to_one = size.least <= required.len() + 1 && size.most.is_none_or(|most| most == required.len() + 1);
    if optional > 0 && !(is_closed && counts_to_one && names.len() <= MOST_COUNTED_PROPERTIES) {
        simplifier.relaxed |= size != Count::default();
        size = Count::default();
    }

    simplifier.count_repeats(size)?;
    let mut schema = json!({ "type": "object" });
    schema["properties"] = properties.into();
    schema["required"] = required.into();
    if !by_pattern.is_empty() {
        schema["patternProperties"] = by_pattern.into();
    }
    schema["additionalProperties"] = additional;
    Ok(with_count(schema, size, ["minProperties", "maxProperties"]))
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn allowed_names(simplifier: &mut Simplifier<'_>, name_rules: &[NodeId]) -> Result<Names> {
    if name_rules.is_empty() {
        return Ok(Names::Any);
    }
    let schema = simplifier.inline(name_rules, Types::STRING)?;
    let schema = simplifier.followed(&schema).clone();
    if schema == json!({ "type": "string" }) {
        return Ok(Names::Any);
    }
    if schema == false || schema["enum"].is_array() {
        let listed = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        return Ok(Names::Listed(listed.map(str::to_owned).collect()));
    }
    simplifier.relaxed = true;
    let (least, most) = (schema["minLength"].as_u64(), schema["maxLength"].as_u64());
    Ok(match schema["pattern"].as_str().or(schema["allOf"][0]["pattern"].as_str()) {
        Some(pattern) => Names::Matching(pattern.to_owned()),
        None if least.is_none() && most.is_none() => Names::Any,
        None => {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            Names::Matching(format!(r"^[\s\S]{{{},{most}}}$", least.unwrap_or(0)))
        }
    })
}

/// The `patternProperties` and the `additionalProperties` for names other than the `declared`.
fn other_properties(
    simplifier: &mut Simplifier<'_>,
    all: &[&ObjectRules],
    declared: &[&str],
    allowed_names: &Names,
) -> Result<(Map<String, Value>, Value)> {
    let closed = || Ok((Map::new(), false.into()));
    let mut patterns: Vec<PatternId> = all.iter().flat_map(|rules| &rules.by_pattern).map(|it| it.0).collect();
    simplifier.checker.spend(patterns.len())?;
    patterns.sort_unstable();
    patterns.dedup();
    let additional_roots: Vec<NodeId> = all.iter().filter_map(|rules| rules.additional).collect();

    match allowed_names {
        Names::Listed(_) => return closed(),
        Names::Matching(pattern) if patterns.is_empty() && declared.is_empty() && holds(simplifier, &[pattern])? => {
            return Ok((Map::from_iter([(pattern.clone(), simplifier.part(&additional_roots)?)]), false.into()));
        }
        _ => {}
    }
    // Other properties are never needed, so where the grammar cannot tell their names apart it allows none.
    let graph = simplifier.graph;
    let sources: Vec<&str> = patterns.iter().map(|&id| graph.patterns[id].for_grammar[0].as_str()).collect();
    if !patterns.is_empty() && (patterns.len() > MOST_NAME_PATTERNS || !holds(simplifier, &sources)?) {
        return closed();
    }
    for &id in &patterns {
        // llguidance would merge the pattern's schema into that of a declared name which it matches.
        for name in declared {
            if !graph.patterns[id].is_regular || simplifier.checker.finds(id, name)? {
                return closed();
            }
        }
        simplifier.relaxed |= !graph.patterns[id].is_regular;
    }
    let mut by_pattern = Map::new();
    for (&id, source) in patterns.iter().zip(sources) {
        let root =
            |rules: &&ObjectRules| rules.by_pattern.iter().find(|it| it.0 == id).map(|it| it.1).or(rules.additional);
        by_pattern.insert(source.to_owned(), simplifier.part(&all.iter().filter_map(root).collect::<Vec<_>>())?);
    }
    Ok((by_pattern, simplifier.part(&additional_roots)?))
}

/// Whether llguidance takes these patterns of names. It needs to see that no name matches two.
fn holds(simplifier: &mut Simplifier<'_>, patterns: &[&str]) -> Result<bool> {
    let patterns: Map<String, Value> = patterns.iter().map(|&pattern| (pattern.to_owned(), true.into())).collect();
    simplifier.count_parts(0, patterns.keys().map(String::len).sum())?;
    simplifier.grammar_holds(&json!({ "type": "object", "patternProperties": patterns }))
}
