//! A schema as a list of nodes that refer to each other by index, with the drafts' spellings made one.

use std::cmp::Ordering;
use std::collections::HashMap;

use serde_json::{Number, Value};

use super::pattern::Pattern;

pub(super) type NodeId = usize;
pub(super) type PatternId = usize;
pub(super) const ROOT: NodeId = 0;

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub patterns: Vec<Pattern>,
    /// How near the nodes and patterns come to the nearest of their limits, from 0 to 1.
    pub share_of_limits: f64,
}

/// One schema or subschema. A value must meet every field.
#[derive(Default)]
pub(super) struct Node {
    /// How many keywords the node has, besides annotations and those that went into `all_of`.
    pub keywords: usize,
    pub types: Types,
    /// `enum` or `const`.
    pub values: Option<Vec<Value>>,
    /// The nodes of `allOf` and `$ref`, and one for each `anyOf`, `oneOf` and `const`.
    pub all_of: Vec<NodeId>,
    /// Whether the node has a `$ref`.
    pub refers: bool,
    /// A node that has this has nothing else.
    pub choice: Option<Choice>,
    pub not: Option<NodeId>,
    /// `if`, and each dependency of one property on another.
    pub conditions: Vec<Condition>,
    pub number: NumberRules,
    pub string: StringRules,
    pub array: ArrayRules,
    pub object: ObjectRules,
}

impl Node {
    /// The nodes that apply to the same value as this one, and not to a part of it.
    pub fn in_place(&self) -> impl Iterator<Item = NodeId> {
        let options = self.choice.iter().flat_map(|choice| &choice.options);
        let branches = self.conditions.iter().flat_map(|it| [Some(it.test), it.then, it.otherwise]).flatten();
        self.all_of.iter().chain(options).copied().chain(self.not).chain(branches)
    }
}

pub(super) struct Choice {
    pub options: Vec<NodeId>,
    /// `oneOf`, and not `anyOf`.
    pub exactly_one: bool,
}

pub(super) struct Condition {
    pub test: NodeId,
    pub then: Option<NodeId>,
    pub otherwise: Option<NodeId>,
}

/// A set of JSON's types, one to a bit.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Types(pub u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// A number that is not an integer.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if float(number).fract() == 0.0 => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl Default for Types {
    fn default() -> Self {
        Self::ALL
    }
}

/// The least and the most characters, items or properties.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Count {
    pub least: usize,
    pub most: Option<usize>,
}

impl Count {
    pub fn allows(self, count: usize) -> bool {
        self.least <= count && self.most.is_none_or(|most| count <= most)
    }

    /// The counts that all of `counts` allow.
    pub fn common(counts: impl Iterator<Item = Self>) -> Self {
        counts.fold(Self::default(), |first, second| Self {
            least: first.least.max(second.least),
            most: first.most.into_iter().chain(second.most).min(),
        })
    }
}

pub(super) struct Bound {
    pub keyword: &'static str,
    pub limit: Number,
    /// How a value that is within the bound compares with `limit`.
    pub side: Ordering,
    pub exclusive: bool,
}

#[derive(Default)]
pub(super) struct NumberRules {
    pub bounds: Vec<Bound>,
    pub multiple_of: Option<Number>,
}

#[derive(Default)]
pub(super) struct StringRules {
    pub length: Count,
    /// `pattern`, and that of a `format` that is known here.
    pub patterns: Vec<PatternId>,
    /// A `format` that is left to llguidance.
    pub format: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct ArrayRules {
    pub length: Count,
    pub prefix: Vec<NodeId>,
    /// The items after `prefix`.
    pub rest: Option<NodeId>,
    pub unique: bool,
    pub contains: Option<(NodeId, Count)>,
}

impl ArrayRules {
    pub fn item(&self, index: usize) -> Option<NodeId> {
        self.prefix.get(index).copied().or(self.rest)
    }
}

#[derive(Default)]
pub(super) struct ObjectRules {
    pub size: Count,
    /// The keys of `properties`, in the schema's order.
    pub order: Vec<String>,
    pub properties: HashMap<String, NodeId>,
    pub required: Vec<String>,
    pub by_pattern: Vec<(PatternId, NodeId)>,
    pub additional: Option<NodeId>,
    pub names: Option<NodeId>,
}

pub(super) fn float(number: &Number) -> f64 {
    number.as_f64().unwrap_or(f64::NAN)
}

/// Compares by value, so that `1` equals `1.0`, and large integers keep all their digits.
pub(super) fn compare(first: &Number, second: &Number) -> Option<Ordering> {
    match (first.as_i128(), second.as_i128()) {
        (Some(first), Some(second)) => Some(first.cmp(&second)),
        _ => float(first).partial_cmp(&float(second)),
    }
}
