//! Whether a value meets a node, in bounded time and stack.

use std::cmp::Ordering;
use std::collections::HashSet;

use serde_json::{Map, Number, Value};

use super::graph::{
    ArrayRules, Graph, Node, NodeId, NumberRules, ObjectRules, PatternId, StringRules, Types, compare, float,
};

/// How many nodes may be open at once. With no optimisation each takes under 2 KiB of the caller's stack.
const DEEPEST: usize = 400;
/// How many bytes of a string are read for one step of work.
const BYTES_PER_STEP: usize = 64;

pub(super) enum Fault {
    /// `path` leads to the value at fault, with its last step first.
    Broken { keyword: &'static str, path: Vec<String> },
    /// The work or the depth ran out before the answer was known.
    TooHard,
}

pub(super) type Checked<T = ()> = Result<T, Fault>;

fn require(met: bool, keyword: &'static str) -> Checked {
    if met { Ok(()) } else { Err(Fault::Broken { keyword, path: Vec::new() }) }
}

/// Whether a value passed its check, or an error if that is not known.
fn verdict(outcome: Checked) -> Checked<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(Fault::Broken { .. }) => Ok(false),
        Err(Fault::TooHard) => Err(Fault::TooHard),
    }
}

pub(super) struct Checker<'a> {
    graph: &'a Graph,
    pub steps_left: usize,
    depth: usize,
}

impl<'a> Checker<'a> {
    pub fn new(graph: &'a Graph, steps: usize) -> Self {
        Self { graph, steps_left: steps, depth: 0 }
    }

    pub fn spend(&mut self, steps: usize) -> Checked {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or(Fault::TooHard)?;
        Ok(())
    }

    fn spend_on(&mut self, text: &str) -> Checked {
        self.spend(1 + text.len() / BYTES_PER_STEP)
    }

    pub fn check(&mut self, id: NodeId, value: &Value) -> Checked {
        self.spend(1)?;
        if self.depth == DEEPEST {
            return Err(Fault::TooHard);
        }
        self.depth += 1;
        let outcome = self.check_node(&self.graph.nodes[id], value);
        self.depth -= 1;
        outcome
    }

    pub fn meets(&mut self, id: NodeId, value: &Value) -> Checked<bool> {
        verdict(self.check(id, value))
    }

    /// As [`meets`](Self::meets). Without `with_values`, the node's `enum` is taken to hold the value.
    pub fn meets_node(&mut self, node: &Node, value: &Value, with_values: bool) -> Checked<bool> {
        self.spend(1)?;
        verdict(if with_values { self.check_node(node, value) } else { self.check_besides_values(node, value) })
    }

    /// Checks the property or item `step` of a value.
    fn check_part(&mut self, id: NodeId, part: &Value, step: &dyn ToString) -> Checked {
        let mut outcome = self.check(id, part);
        if let Err(Fault::Broken { path, .. }) = &mut outcome {
            path.push(step.to_string());
        }
        outcome
    }

    fn check_node(&mut self, node: &Node, value: &Value) -> Checked {
        if let Some(values) = &node.values {
            let mut listed = false;
            for other in values {
                listed = listed || self.equal(value, other)?;
            }
            require(listed, "enum or const")?;
        }
        self.check_besides_values(node, value)
    }

    fn check_besides_values(&mut self, node: &Node, value: &Value) -> Checked {
        require(node.types.meets(Types::of(value)), "type")?;
        match value {
            Value::Number(number) => check_number(&node.number, number)?,
            Value::String(text) => self.check_string(&node.string, text)?,
            Value::Array(items) => self.check_array(&node.array, items)?,
            Value::Object(fields) => self.check_object(&node.object, fields)?,
            Value::Null | Value::Bool(_) => {}
        }
        self.check_in_place(node, value)
    }

    fn check_in_place(&mut self, node: &Node, value: &Value) -> Checked {
        for &id in &node.all_of {
            self.check(id, value)?;
        }
        if let Some(choice) = &node.choice {
            let (enough, keyword) = if choice.exactly_one { (2, "oneOf") } else { (1, "anyOf") };
            let mut met = 0;
            for &option in &choice.options {
                met += usize::from(met < enough && self.meets(option, value)?);
            }
            require(met == 1, keyword)?;
        }
        if let Some(id) = node.not {
            require(!self.meets(id, value)?, "not")?;
        }
        for condition in &node.conditions {
            if let Some(id) = if self.meets(condition.test, value)? { condition.then } else { condition.otherwise } {
                self.check(id, value)?;
            }
        }
        Ok(())
    }

    fn check_string(&mut self, rules: &StringRules, text: &str) -> Checked {
        self.spend_on(text)?;
        require(rules.length.allows(text.chars().count()), "minLength or maxLength")?;
        for &pattern in &rules.patterns {
            require(self.finds(pattern, text)?, "pattern or format")?;
        }
        Ok(())
    }

    pub fn finds(&mut self, pattern: PatternId, text: &str) -> Checked<bool> {
        let pattern = &self.graph.patterns[pattern];
        self.spend(pattern.steps(text.len()))?;
        pattern.is_found_in(text).ok_or(Fault::TooHard)
    }

    fn check_array(&mut self, rules: &ArrayRules, items: &[Value]) -> Checked {
        self.spend(items.len())?;
        require(rules.length.allows(items.len()), "minItems or maxItems")?;
        for (index, item) in items.iter().enumerate() {
            if let Some(id) = rules.item(index) {
                self.check_part(id, item, &index)?;
            }
        }
        if let Some((id, count)) = rules.contains {
            let mut met = 0;
            for item in items {
                met += usize::from(self.meets(id, item)?);
            }
            require(count.allows(met), "contains")?;
        }
        if rules.unique {
            let mut seen = HashSet::new();
            for item in items {
                let text = canonical(item).to_string();
                self.spend(text.len())?;
                require(seen.insert(text), "uniqueItems")?;
            }
        }
        Ok(())
    }

    fn check_object(&mut self, rules: &ObjectRules, fields: &Map<String, Value>) -> Checked {
        require(rules.size.allows(fields.len()), "minProperties or maxProperties")?;
        for name in &rules.required {
            self.spend_on(name)?;
            require(fields.contains_key(name), "required")?;
        }
        for (name, value) in fields {
            if let Some(id) = rules.names {
                require(self.meets(id, &name.as_str().into())?, "propertyNames")?;
            }
            for id in self.property_nodes(rules, name)? {
                self.check_part(id, value, name)?;
            }
        }
        Ok(())
    }

    /// The nodes that the value of the property `name` must meet.
    pub fn property_nodes(&mut self, rules: &ObjectRules, name: &str) -> Checked<Vec<NodeId>> {
        self.spend_on(name)?;
        let mut nodes = Vec::from_iter(rules.properties.get(name).copied());
        for &(pattern, id) in &rules.by_pattern {
            if self.finds(pattern, name)? {
                nodes.push(id);
            }
        }
        nodes.extend(rules.additional.filter(|_| nodes.is_empty()));
        Ok(nodes)
    }

    /// JSON Schema's equality, in which `1` is `1.0`, and the order of properties does not matter.
    fn equal(&mut self, first: &Value, second: &Value) -> Checked<bool> {
        self.spend_on(first.as_str().unwrap_or_default())?;
        match (first, second) {
            (Value::Number(first), Value::Number(second)) => Ok(compare(first, second) == Some(Ordering::Equal)),
            (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => {
                let [first, second] = [first, second].map(|value| canonical(value).to_string());
                self.spend((first.len() + second.len()) / 4)?;
                Ok(first == second)
            }
            _ => Ok(first == second),
        }
    }
}

/// The one spelling of all values that are equal to `value`.
fn canonical(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() && float(number).fract() == 0.0 && float(number).abs() < 1e18 => {
            (float(number) as i64).into()
        }
        Value::Array(items) => items.iter().map(canonical).collect(),
        Value::Object(fields) => {
            let mut fields: Map<_, _> = fields.iter().map(|(name, value)| (name.clone(), canonical(value))).collect();
            fields.sort_keys();
            fields.into()
        }
        _ => value.clone(),
    }
}

fn check_number(rules: &NumberRules, number: &Number) -> Checked {
    for bound in &rules.bounds {
        let order = compare(number, &bound.limit);
        require(order == Some(bound.side) || (order == Some(Ordering::Equal) && !bound.exclusive), bound.keyword)?;
    }
    require(rules.multiple_of.as_ref().is_none_or(|step| is_multiple(number, step)), "multipleOf")
}

/// Decimal fractions are rounded when they are read, so 0.3 is a multiple of 0.1 only to within a few last bits.
fn is_multiple(number: &Number, step: &Number) -> bool {
    if let (Some(number), Some(step)) = (number.as_i128(), step.as_i128()) {
        return number % step == 0;
    }
    let quotient = float(number) / float(step);
    (quotient - quotient.round()).abs() <= 4.0 * f64::EPSILON * quotient.abs()
}
