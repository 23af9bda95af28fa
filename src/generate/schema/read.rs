//! From a client's JSON to a [`Graph`]. Only what the root can reach is read, and nothing is ever fetched.

use std::cmp::Ordering::{Greater, Less};
use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::graph::{Bound, Choice, Condition, Count, Graph, Node, NodeId, PatternId, Types, float};
use super::pattern::{self, Pattern};
use super::{largest_share, past_limit, refusal, shortened};
use crate::Result;

const MOST_TEXT_BYTES: usize = 1 << 20;
const MOST_VALUES: usize = 100_000;
/// As deep as `serde_json` reads.
const DEEPEST_JSON: usize = 128;
const MOST_NODES: usize = 12_000;
/// The longest chain of subschemas that all apply to one value, through `$ref`, `allOf` and the like.
const LONGEST_CHAIN: usize = 64;
/// The largest integer in an `enum`. llguidance holds numbers as `f64`.
const LARGEST_LITERAL: u64 = 1 << 53;

/// A subschema that is yet to be read, with the node that it will become and its place, for errors.
struct Pending<'a> {
    schema: &'a Value,
    id: NodeId,
    place: String,
}

struct Reader<'a> {
    root: &'a Value,
    graph: Graph,
    /// By the address of each subschema, so that a reference to one finds its node.
    ids: HashMap<*const Value, NodeId>,
    /// The subschemas that have an `$id`, or an `$anchor` with `#` before it.
    named: HashMap<String, &'a Value>,
    pending: Vec<Pending<'a>>,
    pattern_ids: HashMap<&'a str, PatternId>,
    pattern_budget: pattern::Budget,
    /// The JSON pointer of the schema that is being read.
    place: String,
}

pub(super) fn read(root: &Value) -> Result<Graph> {
    let mut reader = Reader {
        root,
        graph: Graph::default(),
        ids: HashMap::new(),
        named: survey(root)?,
        pending: Vec::new(),
        pattern_ids: HashMap::new(),
        pattern_budget: pattern::Budget::default(),
        place: String::new(),
    };
    reader.queue(root, "#")?;
    while let Some(Pending { schema, id, place }) = reader.pending.pop() {
        reader.place = place;
        reader.graph.nodes[id] = reader.node(schema)?;
    }
    let mut lengths = vec![None; reader.graph.nodes.len()];
    for id in 0..lengths.len() {
        chain_length(&reader.graph, id, LONGEST_CHAIN, &mut lengths)?;
    }
    let compiled = (reader.pattern_budget.compiled_bytes, pattern::MOST_COMPILED_BYTES);
    reader.graph.share_of_limits = largest_share([(reader.graph.nodes.len(), MOST_NODES), compiled]);
    Ok(reader.graph)
}

/// Checks the size of the whole document, and finds the parts that have names.
fn survey(root: &Value) -> Result<HashMap<String, &Value>> {
    let (mut named, mut values, mut bytes) = (HashMap::new(), 0, 0);
    let mut waiting = vec![(root, 0)];
    while let Some((value, depth)) = waiting.pop() {
        values += value.as_array().map(Vec::len).or(value.as_object().map(Map::len)).unwrap_or(0);
        bytes += value.as_str().map_or(0, str::len);
        bytes += value.as_object().map_or(0, |fields| fields.keys().map(String::len).sum());
        for (used, limit, what) in [
            (values, MOST_VALUES, "JSON values"),
            (bytes, MOST_TEXT_BYTES, "bytes of text"),
            (depth, DEEPEST_JSON, "levels of JSON"),
        ] {
            if used > limit {
                return Err(past_limit(limit, what));
            }
        }
        named.extend(value["$id"].as_str().map(|id| (id.to_owned(), value)));
        named.extend(value["$anchor"].as_str().map(|anchor| (format!("#{anchor}"), value)));
        let items = value.as_array().into_iter().flatten();
        let fields = value.as_object().into_iter().flat_map(Map::values);
        waiting.extend(items.chain(fields).map(|part| (part, depth + 1)));
    }
    Ok(named)
}

/// The length of the longest chain of in-place subschemas from `id`, which must be within `room`. A loop has no end.
fn chain_length(graph: &Graph, id: NodeId, room: usize, lengths: &mut [Option<usize>]) -> Result<usize> {
    if room < lengths[id].unwrap_or(1) {
        return Err(refusal(format_args!(
            "has a loop of $ref that enters no property or item, or such a chain past the limit of {LONGEST_CHAIN}"
        )));
    }
    if let Some(length) = lengths[id] {
        return Ok(length);
    }
    let mut longest = 0;
    for next in graph.nodes[id].in_place() {
        longest = longest.max(chain_length(graph, next, room - 1, lengths)?);
    }
    Ok(*lengths[id].insert(longest + 1))
}

impl<'a> Reader<'a> {
    fn add(&mut self, node: Node) -> Result<NodeId> {
        if self.graph.nodes.len() == MOST_NODES {
            return Err(past_limit(MOST_NODES, "subschemas"));
        }
        self.graph.nodes.push(node);
        Ok(self.graph.nodes.len() - 1)
    }

    /// The node of `schema`, which will be read later if it has not been yet.
    fn queue(&mut self, schema: &'a Value, place: &str) -> Result<NodeId> {
        if let Some(&id) = self.ids.get(&std::ptr::from_ref(schema)) {
            return Ok(id);
        }
        let id = self.add(Node::default())?;
        self.ids.insert(schema, id);
        self.pending.push(Pending { schema, id, place: shortened(place).to_owned() });
        Ok(id)
    }

    fn child(&mut self, schema: &'a Value, path: &str) -> Result<NodeId> {
        self.queue(schema, &format!("{}/{path}", self.place))
    }

    fn optional_child(&mut self, parent: &'a Value, keyword: &str) -> Result<Option<NodeId>> {
        Some(&parent[keyword]).filter(|schema| !schema.is_null()).map(|schema| self.child(schema, keyword)).transpose()
    }

    fn children(&mut self, list: &'a Value, keyword: &str) -> Result<Vec<NodeId>> {
        let list = self.expect(list.as_array(), keyword, "a list of schemas")?;
        list.iter().enumerate().map(|(index, schema)| self.child(schema, &format!("{keyword}/{index}"))).collect()
    }

    fn expect<T>(&self, found: Option<T>, keyword: &str, expected: &str) -> Result<T> {
        found.ok_or_else(|| refusal(format_args!("needs {expected} as {keyword}, at {}", self.place)))
    }

    fn count(&self, value: &Value, keyword: &str) -> Result<usize> {
        let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        Ok(self.expect(count, keyword, "a count")? as usize)
    }

    fn names(&self, list: &Value, keyword: &str) -> Result<Vec<String>> {
        let names = list.as_array().and_then(|list| list.iter().map(|name| name.as_str().map(Into::into)).collect());
        self.expect(names, keyword, "a list of names")
    }

    fn pattern(&mut self, source: &'a str) -> Result<PatternId> {
        if let Some(&id) = self.pattern_ids.get(source) {
            return Ok(id);
        }
        self.graph.patterns.push(Pattern::new(source, &self.place, &mut self.pattern_budget)?);
        self.pattern_ids.insert(source, self.graph.patterns.len() - 1);
        Ok(self.graph.patterns.len() - 1)
    }

    fn node(&mut self, schema: &'a Value) -> Result<Node> {
        let fields = match schema {
            Value::Bool(true) => return Ok(Node::default()),
            Value::Bool(false) => return Ok(Node { keywords: 1, types: Types::NONE, ..Node::default() }),
            Value::Object(fields) => fields,
            _ => return Err(refusal(format_args!("needs an object, true or false at {}", self.place))),
        };
        let mut node = Node::default();
        // Some clients write null for each keyword that they do not use.
        for (keyword, value) in fields.iter().filter(|(keyword, value)| !value.is_null() || *keyword == "const") {
            self.conjunct(&mut node, keyword, value)?;
            let counts = self.general_keyword(&mut node, schema, keyword, value)?
                || self.scalar_keyword(&mut node, schema, keyword, value)?
                || self.array_keyword(&mut node, schema, keyword, value)?
                || self.object_keyword(&mut node, keyword, value)?;
            node.keywords += usize::from(counts);
        }
        Ok(node)
    }

    /// Reads `keyword` if it is one of those that become nodes in `all_of`.
    fn conjunct(&mut self, node: &mut Node, keyword: &str, value: &'a Value) -> Result<()> {
        match keyword {
            "$ref" => {
                node.all_of.push(self.reference(self.expect(value.as_str(), keyword, "a string")?)?);
                node.refers = true;
            }
            "allOf" => node.all_of.extend(self.children(value, keyword)?),
            "anyOf" | "oneOf" => {
                let choice = Choice { options: self.children(value, keyword)?, exactly_one: keyword == "oneOf" };
                node.all_of.push(self.add(Node { keywords: 1, choice: Some(choice), ..Node::default() })?);
            }
            "const" => {
                let values = Some(self.literals(std::slice::from_ref(value))?);
                node.all_of.push(self.add(Node { keywords: 1, values, ..Node::default() })?);
            }
            _ => {}
        }
        Ok(())
    }

    fn reference(&mut self, target: &str) -> Result<NodeId> {
        let (document, fragment) = target.split_once('#').unwrap_or((target, ""));
        let (place, target) = (&self.place, shortened(target));
        let document = if document.is_empty() { Some(self.root) } else { self.named.get(document).copied() };
        let document = document.ok_or_else(|| {
            refusal(format_args!(
                "refers to another document, {target}, at {place}; none is fetched, so put it in $defs"
            ))
        })?;
        let found = match &*percent_decode_str(fragment).decode_utf8_lossy() {
            "" | "/" => Some(document),
            pointer if pointer.starts_with('/') => document.pointer(pointer),
            anchor => self.named.get(&format!("#{anchor}")).copied(),
        };
        let found = found.ok_or_else(|| refusal(format_args!("has nothing at {target}, the $ref at {place}")))?;
        self.queue(found, target)
    }

    fn literals(&self, values: &[Value]) -> Result<Vec<Value>> {
        fn is_exact(value: &Value) -> bool {
            match value {
                Value::Number(number) => number.as_i128().is_none_or(|it| it.unsigned_abs() <= LARGEST_LITERAL.into()),
                Value::Array(items) => items.iter().all(is_exact),
                Value::Object(fields) => fields.values().all(is_exact),
                _ => true,
            }
        }
        self.expect(values.iter().all(is_exact).then(|| values.to_vec()), "enum or const", "integers of at most 2^53")
    }

    /// This and the next three read `keyword` if it is theirs, and tell whether it was.
    fn general_keyword(&mut self, node: &mut Node, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<bool> {
        match keyword {
            "type" => {
                let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let types = names.iter().try_fold(0, |types, name| Some(types | Types::named(name.as_str()?)?.0));
                node.types = Types(self.expect(types, keyword, "one or more of JSON's types")?);
            }
            "enum" => node.values = Some(self.literals(self.expect(value.as_array(), keyword, "a list")?)?),
            "not" => node.not = Some(self.child(value, keyword)?),
            "if" => node.conditions.push(Condition {
                test: self.child(value, keyword)?,
                then: self.optional_child(schema, "then")?,
                otherwise: self.optional_child(schema, "else")?,
            }),
            "unevaluatedProperties" | "unevaluatedItems" | "$dynamicRef" | "$recursiveRef" if value != true => {
                return Err(refusal(format_args!("has {keyword} at {}, which is not supported", self.place)));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn scalar_keyword(&mut self, node: &mut Node, schema: &Value, keyword: &str, value: &'a Value) -> Result<bool> {
        // In draft 4, `exclusiveMinimum: true` makes `minimum` exclusive.
        let bounds = [
            ("minimum", Greater, schema["exclusiveMinimum"] == true),
            ("maximum", Less, schema["exclusiveMaximum"] == true),
            ("exclusiveMinimum", Greater, true),
            ("exclusiveMaximum", Less, true),
        ];
        if let Some((keyword, side, exclusive)) = bounds.into_iter().find(|bound| bound.0 == keyword) {
            if !value.is_boolean() {
                let limit = self.expect(value.as_number(), keyword, "a number")?.clone();
                node.number.bounds.push(Bound { keyword, limit, side, exclusive });
            }
            return Ok(true);
        }
        match keyword {
            "multipleOf" => {
                let step = value.as_number().filter(|step| float(step) > 0.0);
                node.number.multiple_of = Some(self.expect(step, keyword, "a positive number")?.clone());
            }
            "minLength" => node.string.length.least = self.count(value, keyword)?,
            "maxLength" => node.string.length.most = Some(self.count(value, keyword)?),
            "pattern" => {
                node.string.patterns.push(self.pattern(self.expect(value.as_str(), keyword, "a string")?)?)
            }
            "format" => {
                let name = self.expect(value.as_str(), keyword, "a string")?;
                node.string.format = pattern::GRAMMAR_FORMATS.into_iter().find(|&known| known == name);
                node.string.patterns.extend(pattern::of_format(name).map(|source| self.pattern(source)).transpose()?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn array_keyword(&mut self, node: &mut Node, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<bool> {
        let rules = &mut node.array;
        match keyword {
            "minItems" => rules.length.least = self.count(value, keyword)?,
            "maxItems" => rules.length.most = Some(self.count(value, keyword)?),
            "prefixItems" => rules.prefix = self.children(value, keyword)?,
            // This is how a tuple was written before the draft of 2020.
            "items" if value.is_array() => {
                rules.prefix = self.children(value, keyword)?;
                rules.rest = self.optional_child(schema, "additionalItems")?;
            }
            "items" => rules.rest = Some(self.child(value, keyword)?),
            "uniqueItems" => rules.unique = self.expect(value.as_bool(), keyword, "true or false")?,
            "contains" => {
                let count = |keyword| schema.get(keyword).map(|count| self.count(count, keyword)).transpose();
                let count = Count { least: count("minContains")?.unwrap_or(1), most: count("maxContains")? };
                rules.contains = Some((self.child(value, keyword)?, count));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn object_keyword(&mut self, node: &mut Node, keyword: &str, value: &'a Value) -> Result<bool> {
        let rules = &mut node.object;
        match keyword {
            "minProperties" => rules.size.least = self.count(value, keyword)?,
            "maxProperties" => rules.size.most = Some(self.count(value, keyword)?),
            // Tools written by hand often have `required: true` in a property, which means nothing since draft 4.
            "required" if !value.is_boolean() => rules.required = self.names(value, keyword)?,
            "additionalProperties" => rules.additional = Some(self.child(value, keyword)?),
            "propertyNames" => rules.names = Some(self.child(value, keyword)?),
            "properties" => {
                for (name, schema) in self.expect(value.as_object(), keyword, "an object")? {
                    rules.properties.insert(name.clone(), self.child(schema, &format!("{keyword}/{name}"))?);
                    rules.order.push(name.clone());
                }
            }
            "patternProperties" => {
                for (source, schema) in self.expect(value.as_object(), keyword, "an object")? {
                    rules.by_pattern.push((self.pattern(source)?, self.child(schema, keyword)?));
                }
            }
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                for (name, needs) in self.expect(value.as_object(), keyword, "an object")? {
                    let then = match needs {
                        Value::Array(_) => self.object_with(self.names(needs, keyword)?)?,
                        schema => self.child(schema, keyword)?,
                    };
                    let test = self.object_with(vec![name.clone()])?;
                    node.conditions.push(Condition { test, then: Some(then), otherwise: None });
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A node that only objects with all of the properties `required` meet.
    fn object_with(&mut self, required: Vec<String>) -> Result<NodeId> {
        let mut node = Node { keywords: 2, types: Types::OBJECT, ..Node::default() };
        node.object.required = required;
        self.add(node)
    }
}
