//! The bodies and replies of each API for embeddings and reranking.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

use crate::model::embedder::{Input, of_unit_length};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{Fields, read};

const MOST_INPUTS: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    OpenAi,
    Ollama,
    /// ollama's first, for one text.
    OllamaSingle,
    /// Jina's and Cohere's.
    Rerank,
}

pub enum Source {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Order {
    /// The field that holds the sources.
    pub field: &'static str,
    pub sources: Vec<Source>,
    pub query: Option<String>,
    pub cuts: bool,
    pub dimensions: Option<usize>,
    in_base64: bool,
    top: usize,
    returns_documents: bool,
}

/// A `Value` would widen floats, and write twice the digits.
#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Values,
}

impl Form {
    pub const PATHS: [(&str, Self); 6] = [
        ("/v1/embeddings", Self::OpenAi),
        ("/api/embed", Self::Ollama),
        ("/api/embeddings", Self::OllamaSingle),
        ("/v1/rerank", Self::Rerank),
        ("/v2/rerank", Self::Rerank),
        ("/rerank", Self::Rerank),
    ];

    pub fn read(self, fields: &mut Fields) -> ApiResult<Order> {
        let (is_ollama, reranks) = (matches!(self, Self::Ollama | Self::OllamaSingle), self == Self::Rerank);
        let field = match self {
            Self::OpenAi | Self::Ollama => "input",
            Self::OllamaSingle => "prompt",
            Self::Rerank => "documents",
        };
        let items = match self {
            Self::OllamaSingle => vec![fields.required::<String>(field)?.into()],
            // With no input, ollama only loads the model.
            Self::Ollama if fields.get(field).is_none_or(|input| input == "") => Vec::new(),
            _ => match fields.required(field)? {
                Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
                one => vec![one],
            },
        };
        if items.len() > MOST_INPUTS || items.is_empty() && self == Self::OpenAi {
            return Err(ApiError::field(field, format!("give from 1 to {MOST_INPUTS} items")));
        }
        let source = |mut item: Value| match item {
            Value::Array(_) if self == Self::OpenAi => read(field, item).map(Source::Tokens),
            Value::Object(_) if reranks => read(field, item["text"].take()).map(Source::Text),
            _ => read(field, item).map(Source::Text),
        };
        let in_base64 = match fields.optional::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => self == Self::OpenAi,
            Some(_) => return Err(ApiError::field("encoding_format", "give float or base64")),
        };
        fields.ignore(&["user", "options", "keep_alive", field]);
        Ok(Order {
            field,
            sources: items.into_iter().map(source).collect::<ApiResult<_>>()?,
            query: reranks.then(|| fields.required("query")).transpose()?,
            cuts: fields.optional("truncate")?.unwrap_or(is_ollama),
            dimensions: if reranks { None } else { fields.optional("dimensions")? },
            in_base64,
            top: fields.optional("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX),
            returns_documents: fields.optional("return_documents")?.unwrap_or(false),
        })
    }

    pub fn write(
        self,
        order: &Order,
        inputs: &[Input],
        mut results: Vec<Vec<f32>>,
        model: &str,
        took: Duration,
    ) -> String {
        if let Some(count) = order.dimensions {
            results.iter_mut().filter(|row| count < row.len()).for_each(|row| *row = of_unit_length(&row[..count]));
        }
        let tokens: usize = inputs.iter().map(|input| input.ids.len()).sum();
        let mut others = match self {
            Self::OpenAi | Self::Rerank => {
                json!({ "object": "list", "model": model, "usage": { "prompt_tokens": tokens, "total_tokens": tokens } })
            }
            Self::Ollama | Self::OllamaSingle => {
                json!({ "model": model, "total_duration": took.as_nanos() as u64, "prompt_eval_count": tokens })
            }
        };
        if inputs.iter().any(|input| input.was_cut) {
            others["truncated"] = (0..inputs.len()).filter(|&index| inputs[index].was_cut).collect();
        }
        let item = |(index, row): (usize, Vec<f32>)| {
            let bytes = || Vec::from_iter(row.iter().flat_map(|value| value.to_le_bytes()));
            let text = order.in_base64.then(|| BASE64_STANDARD.encode(bytes()));
            Item { object: "embedding", index, embedding: text.map_or(Values::Floats(row), Values::Base64) }
        };
        match self {
            Self::OpenAi => with_field(others, "data", Vec::from_iter(results.into_iter().enumerate().map(item))),
            Self::Ollama => with_field(others, "embeddings", results),
            Self::OllamaSingle => with_field(others, "embedding", results.concat()),
            Self::Rerank => with_field(others, "results", ranking(order, &results.concat())),
        }
    }
}

/// The best first, and of equals the earlier.
fn ranking(order: &Order, scores: &[f32]) -> Vec<Value> {
    let mut indices = Vec::from_iter(0..scores.len());
    indices.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
    let describe = |index: usize| {
        let mut result = json!({ "index": index, "relevance_score": scores[index] });
        if let (true, Source::Text(text)) = (order.returns_documents, &order.sources[index]) {
            result["document"] = json!({ "text": text });
        }
        result
    };
    indices.into_iter().take(order.top).map(describe).collect()
}

fn with_field<T: Serialize>(others: Value, name: &str, value: T) -> String {
    #[derive(Serialize)]
    struct Joined<'a, T> {
        #[serde(flatten)]
        others: Value,
        #[serde(flatten)]
        field: std::collections::BTreeMap<&'a str, T>,
    }
    serde_json::to_string(&Joined { others, field: [(name, value)].into() }).expect("every key is a string")
}
