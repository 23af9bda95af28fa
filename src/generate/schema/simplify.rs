//! From a [`Graph`] to a schema in which llguidance has nothing to merge.
//!
//! The unit of work is a list of nodes that one value must all meet. What a grammar cannot hold is left out, and is
//! checked on the finished answer.

use std::collections::{HashMap, HashSet};

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Map, Value, json};

use super::check::{Checker, Fault};
use super::graph::{Count, Graph, Node, NodeId, ROOT, Types};
use super::{largest_share, numbers, objects, past_limit, refusal, strings};
use crate::{Error, Result};

/// How deep parts may lie within each other, through references too. llguidance recurses just as deep.
const DEEPEST: usize = 256;
/// The parts of the result, with each property's name and each value of an `enum`.
const MOST_PARTS: usize = 12_000;
/// The bytes of the result's property names, `enum` values and patterns.
const MOST_LITERAL_BYTES: usize = 256 << 10;
const MOST_STEPS: usize = 1_000_000;
/// How many distinct parts llguidance may be asked to try.
const MOST_TRIALS: usize = 256;
/// How often a pattern or a range is written out, and so compiled, before it becomes a reference.
const MOST_COPIES: usize = 4;
/// No answer has this many items or characters, so a larger maximum is left out, and a larger minimum cannot be met.
const LARGEST_COUNT: usize = 1 << 20;

pub(super) struct Simplified {
    pub schema: Value,
    /// Whether `schema` allows any answer that the graph does not.
    pub relaxed: bool,
    /// How near the work came to the nearest of its limits, from 0 to 1.
    pub share_of_limits: f64,
}

pub(super) fn simplify(graph: &Graph) -> Result<Simplified> {
    let mut simplifier = Simplifier {
        graph,
        checker: Checker::new(graph, MOST_STEPS),
        relaxed: false,
        definitions: Map::new(),
        names: HashMap::new(),
        trials: HashMap::new(),
        leaves: HashMap::new(),
        depth: 0,
        parts: 0,
        literal_bytes: 0,
    };
    let mut root = simplifier.inline(&[ROOT], Types::ALL)?;
    if root == false {
        return Err(refusal("allows no answer"));
    }
    if root.get("$ref").is_some() {
        root = json!({ "anyOf": [root] });
    }
    if !simplifier.definitions.is_empty() {
        root["$defs"] = simplifier.definitions.into();
    }
    let share_of_limits = largest_share([
        (simplifier.parts, MOST_PARTS),
        (simplifier.literal_bytes, MOST_LITERAL_BYTES),
        (MOST_STEPS - simplifier.checker.steps_left, MOST_STEPS),
        (simplifier.trials.len(), MOST_TRIALS),
    ]);
    Ok(Simplified { schema: root, relaxed: simplifier.relaxed, share_of_limits })
}

pub(super) struct Simplifier<'a> {
    pub graph: &'a Graph,
    pub checker: Checker<'a>,
    /// Whether anything has been left out.
    pub relaxed: bool,
    /// The result's `$defs`. One that is being made is null.
    definitions: Map<String, Value>,
    /// The name in `definitions` of each list of nodes that is there.
    names: HashMap<Vec<NodeId>, String>,
    trials: HashMap<String, bool>,
    /// For the text of each costly leaf, a number that names it, and how often it has been used.
    leaves: HashMap<String, (usize, usize)>,
    depth: usize,
    parts: usize,
    literal_bytes: usize,
}

impl From<Fault> for Error {
    fn from(_: Fault) -> Self {
        past_limit(MOST_STEPS, "steps to merge its parts")
    }
}

impl<'a> Simplifier<'a> {
    /// The schema of a value that meets all of `roots`. Where they have a `$ref`, so does it, which ends loops.
    pub fn part(&mut self, roots: &[NodeId]) -> Result<Value> {
        self.part_of(roots, &[])
    }

    /// The same for the nodes `roots` and `flat`, where `flat` has been through [`flatten`](Self::flatten).
    fn part_of(&mut self, roots: &[NodeId], flat: &[NodeId]) -> Result<Value> {
        let (nodes, refers) = self.flatten(roots, flat)?;
        if !refers {
            return self.merge(&nodes, Types::ALL);
        }
        let name = match self.names.get(&nodes) {
            Some(name) => name.clone(),
            None => {
                let name = format!("d{}", self.names.len());
                self.names.insert(nodes.clone(), name.clone());
                self.definitions.insert(name.clone(), Value::Null);
                self.definitions[&name] = self.merge(&nodes, Types::ALL)?;
                name
            }
        };
        self.count_parts(1, 0)?;
        Ok(if self.definitions[&name] == false { false.into() } else { reference(&name) })
    }

    /// As [`part`](Self::part), but written out in place, and for values of `types` alone.
    pub fn inline(&mut self, roots: &[NodeId], types: Types) -> Result<Value> {
        let (nodes, _) = self.flatten(roots, &[])?;
        self.merge(&nodes, types)
    }

    /// `flat`, and then each node with keywords that `roots` reach through `all_of`, and whether a `$ref` was followed.
    fn flatten(&mut self, roots: &[NodeId], flat: &[NodeId]) -> Result<(Vec<NodeId>, bool)> {
        self.checker.spend(flat.len())?;
        let (mut nodes, mut refers) = (flat.to_vec(), false);
        let mut seen: HashSet<NodeId> = flat.iter().copied().collect();
        let mut waiting: Vec<NodeId> = roots.iter().rev().copied().collect();
        while let Some(id) = waiting.pop() {
            self.checker.spend(1)?;
            if seen.insert(id) {
                let node = &self.graph.nodes[id];
                refers |= node.refers;
                nodes.extend((node.keywords > 0).then_some(id));
                waiting.extend(node.all_of.iter().rev());
            }
        }
        Ok((nodes, refers))
    }

    fn merge(&mut self, ids: &[NodeId], types: Types) -> Result<Value> {
        if self.depth == DEEPEST {
            return Err(past_limit(DEEPEST, "levels of nesting, through $ref too"));
        }
        self.count_parts(1, 0)?;
        let graph = self.graph;
        let nodes: Vec<&Node> = ids.iter().map(|&id| &graph.nodes[id]).collect();
        self.depth += 1;
        let merged = if let Some(listing) = nodes.iter().position(|node| node.values.is_some()) {
            self.enumeration(&nodes, listing, types)
        } else if let Some(choosing) = nodes.iter().position(|node| node.choice.is_some()) {
            self.choice(ids, choosing)
        } else {
            self.by_type(&nodes, types)
        };
        self.depth -= 1;
        merged
    }

    /// The values of one node's `enum` that meet all of `nodes`.
    fn enumeration(&mut self, nodes: &[&Node], listing: usize, types: Types) -> Result<Value> {
        let mut allowed = Vec::new();
        'values: for value in nodes[listing].values.iter().flatten().filter(|value| types.meets(Types::of(value))) {
            for (index, node) in nodes.iter().enumerate() {
                if !self.checker.meets_node(node, value, index != listing)? {
                    continue 'values;
                }
            }
            let text = value.to_string();
            self.count_parts(count_values(value), text.len())?;
            allowed.push(value.clone());
        }
        Ok(if allowed.is_empty() { false.into() } else { json!({ "enum": allowed }) })
    }

    /// Merges each option of one choice with the other nodes.
    fn choice(&mut self, ids: &[NodeId], choosing: usize) -> Result<Value> {
        let mut others = ids.to_vec();
        let choice = self.graph.nodes[others.remove(choosing)].choice.as_ref().expect("the node was found by it");
        self.relaxed |= choice.exactly_one;
        let options = choice.options.iter().map(|&option| self.part_of(&[option], &others));
        Ok(any_of(options.collect::<Result<_>>()?))
    }

    fn by_type(&mut self, nodes: &[&'a Node], mut types: Types) -> Result<Value> {
        let mut forbidden_names = Vec::new();
        for node in nodes {
            types.0 &= node.types.0;
            self.relaxed |= !node.conditions.is_empty();
            match node.not.map(|id| &self.graph.nodes[id]) {
                None => {}
                Some(not) if !not.all_of.is_empty() => self.relaxed = true,
                // zod writes `not: {}` for a value that cannot be there.
                Some(not) if not.keywords == usize::from(not.types != Types::ALL) => types.0 &= !not.types.0,
                Some(not) if not.keywords == 1 && not.object.required.len() == 1 => {
                    types.0 &= Types::OBJECT.0;
                    forbidden_names.push(not.object.required[0].as_str());
                }
                Some(_) => self.relaxed = true,
            }
        }
        if nodes.is_empty() && types == Types::ALL {
            return Ok(json!({}));
        }
        let mut options = Vec::new();
        if types.meets(Types::OBJECT) {
            options.push(objects::merge(self, nodes, &forbidden_names)?);
        }
        if types.meets(Types::ARRAY) {
            options.push(self.array(nodes)?);
        }
        if types.meets(Types::STRING) {
            options.push(strings::merge(self, nodes)?);
        }
        if types.meets(Types::NUMBER) {
            self.relaxed |= !types.meets(Types::INTEGER);
            options.push(numbers::merge(self, nodes, !types.meets(Types::FRACTION))?);
        }
        options.extend(types.meets(Types::BOOLEAN).then(|| json!({ "type": "boolean" })));
        options.extend(types.meets(Types::NULL).then(|| json!({ "type": "null" })));
        self.count_parts(options.len().saturating_sub(1), 0)?;
        Ok(any_of(options))
    }

    fn array(&mut self, nodes: &[&Node]) -> Result<Value> {
        let all = || nodes.iter().map(|node| &node.array);
        self.relaxed |= all().any(|rules| rules.unique || rules.contains.is_some());
        let mut length = Count::common(all().map(|rules| rules.length));
        length.least = all().filter_map(|rules| Some(rules.contains?.1.least)).fold(length.least, usize::max);

        // The last of these stands for all the items after the longest prefix.
        let mut items = Vec::new();
        for index in 0..=all().map(|rules| rules.prefix.len()).max().unwrap_or(0) {
            self.checker.spend(nodes.len())?;
            items.push(self.part(&all().filter_map(|rules| rules.item(index)).collect::<Vec<_>>())?);
            if items[index] == false {
                length = Count::common([length, Count { least: 0, most: Some(index) }].into_iter());
                break;
            }
        }
        self.count_repeats(length)?;
        let mut schema = json!({ "type": "array" });
        let rest = items.pop().expect("the range is not empty");
        if !items.is_empty() {
            schema["prefixItems"] = items.into();
        }
        schema["items"] = rest;
        Ok(with_count(schema, length, ["minItems", "maxItems"]))
    }

    /// llguidance counts items and properties with a few rules for each bit of the count.
    pub fn count_repeats(&mut self, count: Count) -> Result<()> {
        let bits = |count: usize| count.clamp(1, LARGEST_COUNT).ilog2() as usize;
        self.count_parts(2 * (bits(count.least) + count.most.map_or(0, bits)), 0)
    }

    pub fn count_parts(&mut self, parts: usize, literal_bytes: usize) -> Result<()> {
        self.parts += parts;
        self.literal_bytes += literal_bytes;
        if self.parts > MOST_PARTS {
            return Err(past_limit(MOST_PARTS, "parts and enum values, once its choices are written out"));
        }
        if self.literal_bytes > MOST_LITERAL_BYTES {
            return Err(past_limit(MOST_LITERAL_BYTES, "bytes of property names, enum values and patterns"));
        }
        Ok(())
    }

    /// `schema`, which has no references and costs llguidance as much as `bytes` of literals, or a reference to it.
    pub fn costly_leaf(&mut self, schema: Value, bytes: usize) -> Result<Value> {
        let next_number = self.leaves.len();
        let (number, uses) = self.leaves.entry(schema.to_string()).or_insert((next_number, 0));
        *uses += 1;
        if *uses <= MOST_COPIES {
            return self.count_parts(0, bytes).map(|()| schema);
        }
        let name = format!("leaf{number}");
        self.definitions.entry(&name).or_insert(schema);
        Ok(reference(&name))
    }

    /// What `schema` refers to, or else `schema` itself.
    pub fn followed<'s>(&'s self, schema: &'s Value) -> &'s Value {
        let name = schema["$ref"].as_str().and_then(|target| target.rsplit('/').next());
        name.map_or(schema, |name| &self.definitions[name])
    }

    /// Whether llguidance compiles `schema`, which has no references. It gives up on patterns that are hard for it.
    pub fn grammar_holds(&mut self, schema: &Value) -> Result<bool> {
        let text = schema.to_string();
        self.checker.spend(1 + text.len() / 64)?;
        if let Some(&holds) = self.trials.get(&text) {
            return Ok(holds);
        }
        if self.trials.len() == MOST_TRIALS {
            return Err(past_limit(MOST_TRIALS, "distinct uses of patterns"));
        }
        let builder = GrammarBuilder::new(None, ParserLimits::default());
        let holds = JsonCompileOptions::default().json_to_llg(builder, schema.clone()).is_ok();
        self.trials.insert(text, holds);
        Ok(holds)
    }
}

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/$defs/{name}") })
}

/// The schema of a value that meets any of `options`.
fn any_of(mut options: Vec<Value>) -> Value {
    options.retain(|option| option != false);
    match options.len() {
        0 => false.into(),
        1 => options.remove(0),
        _ => json!({ "anyOf": options }),
    }
}

/// `schema` with `count` under the two `keywords`, or `false` if no answer can meet the count.
pub(super) fn with_count(mut schema: Value, count: Count, keywords: [&str; 2]) -> Value {
    if count.least > count.most.unwrap_or(usize::MAX).min(LARGEST_COUNT) {
        return false.into();
    }
    if count.least > 0 {
        schema[keywords[0]] = count.least.into();
    }
    if let Some(most) = count.most.filter(|&most| most <= LARGEST_COUNT) {
        schema[keywords[1]] = most.into();
    }
    schema
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}
