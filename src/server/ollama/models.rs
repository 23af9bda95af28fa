//! What ollama tells of models. All of it comes from a file's header, so no model is loaded for it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::generate::InfillMarkers;
use crate::gguf::{self, Gguf};
use crate::import::FileType;
use crate::model::embedder::Purpose;
use crate::server::clock::{now, timestamp};
use crate::server::error::ApiResult;
use crate::server::intake::{Intake, off_this_thread};
use crate::server::models::{Entry, Loaded};
use crate::server::service::Service;
use crate::text::{ChatOptions, ChatTemplate, ReplyParser, Tokenizer};

/// A model that stays for ever is said to stay this long, since some clients cannot hold a later date.
const CENTURY_SECONDS: u64 = 100 * 365 * 86_400;
/// A list in the metadata with more items than this is the vocabulary's, and is left out.
const LONGEST_LIST: usize = 1024;
/// For a header and a tokenizer, while they are read.
const HEADER_BYTES: u64 = 8 << 20;

pub async fn tags(service: &Service) -> ApiResult<Value> {
    let entries = service.models.list().await?;
    off_this_thread(move || Ok(json!({ "models": entries.iter().filter_map(listing).collect::<Value>() }))).await
}

pub async fn running(service: &Service) -> ApiResult<Value> {
    let loaded = service.models.loaded();
    let describe = |Loaded { entry, context, bytes, time_left }| {
        let mut model = listing(&entry)?;
        model["expires_at"] = timestamp(now() + time_left.as_secs().min(CENTURY_SECONDS)).into();
        (model["size"], model["size_vram"], model["context_length"]) = (bytes.into(), 0.into(), context.into());
        Some(model)
    };
    off_this_thread(move || Ok(json!({ "models": loaded.into_iter().filter_map(describe).collect::<Value>() }))).await
}

/// One damaged file does not keep the others from being listed.
fn listing(entry: &Entry) -> Option<Value> {
    let file =
        Gguf::open(&entry.path).inspect_err(|error| tracing::warn!("not listing {}: {error}", entry.name)).ok()?;
    // Clients use the digest only to tell models apart, so it is not worth reading the whole file for.
    let digest = Sha256::digest(format!("{} {} {}", entry.name, file.file_bytes(), entry.modified()));
    Some(json!({
        "name": entry.name,
        "model": entry.name,
        "modified_at": timestamp(entry.modified()),
        "size": file.file_bytes(),
        "digest": format!("{digest:x}"),
        "details": details(&file),
    }))
}

pub async fn show(service: &Service, request: axum::extract::Request) -> ApiResult<Value> {
    let (intake, older_name) = Intake::read(service, request, |fields, _| {
        fields.ignore(&["verbose"]);
        Ok((fields.optional::<String>("name")?, HEADER_BYTES))
    })
    .await?;
    let entry = service.models.find(intake.model.as_deref().or(older_name.as_deref())).await?;
    let template = service.options.chat_template.clone();
    off_this_thread(move || {
        let file = Gguf::open(&entry.path)?;
        let template = template.or_else(|| ChatTemplate::from_metadata(file.metadata()).ok());
        intake.line.set_outcome("answered without a pass");
        Ok(json!({
            "modified_at": timestamp(entry.modified()),
            "template": template.as_ref().map_or("", |template| template.source(&ChatOptions::default())),
            "license": file.metadata().optional::<&str>("general.license")?.unwrap_or_default(),
            "modelfile": "",
            "parameters": "",
            "details": details(&file),
            "model_info": model_info(&file),
            "capabilities": capabilities(&file, template.as_ref())?,
        }))
    })
    .await
}

fn parameter_count(file: &Gguf) -> usize {
    file.tensors().iter().map(|tensor| tensor.dims().iter().product::<usize>()).sum()
}

fn details(file: &Gguf) -> Value {
    let family = file.metadata().optional::<&str>("general.architecture").ok().flatten().unwrap_or_default();
    let parameter_size = match parameter_count(file) as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": parameter_size,
        "quantization_level": quantization(file),
    })
}

/// The one that the file states, or else the type that most of its bytes have.
fn quantization(file: &Gguf) -> String {
    let stated = file.metadata().optional::<u32>("general.file_type").ok().flatten();
    if let Some(known) = FileType::ALL.iter().find(|&&known| Some(known as u32) == stated) {
        return known.to_string();
    }
    let mut bytes: HashMap<&str, usize> = HashMap::new();
    file.tensors().iter().for_each(|tensor| *bytes.entry(tensor.ty().name()).or_default() += tensor.bytes().len());
    bytes.into_iter().max_by_key(|&(name, bytes)| (bytes, name)).unwrap_or_default().0.to_owned()
}

fn model_info(file: &Gguf) -> Map<String, Value> {
    fn to_json(value: &gguf::Value) -> Value {
        match value {
            gguf::Value::String(text) => json!(text),
            gguf::Value::Array(list) if list.len() > LONGEST_LIST => Value::Null,
            gguf::Value::Array(list) => list.iter().map(|item| to_json(&item)).collect(),
            number => number.to_string().parse().unwrap_or_default(),
        }
    }
    let mut info: Map<_, _> = file.metadata().iter().map(|(key, value)| (key.to_owned(), to_json(value))).collect();
    info.insert("general.parameter_count".to_owned(), parameter_count(file).into());
    info
}

fn capabilities(file: &Gguf, template: Option<&ChatTemplate>) -> ApiResult<Vec<&'static str>> {
    match Purpose::of(file)? {
        Some(Purpose::Embedding(_)) => return Ok(vec!["embedding"]),
        Some(Purpose::Reranking) => return Ok(vec!["reranking"]),
        None => {}
    }
    let thinks =
        |template: &ChatTemplate| ReplyParser::new(template.source(&ChatOptions::default()), &[], "").knows_reasoning();
    let all = [
        ("completion", true),
        ("tools", template.is_some_and(|template| template.call_form().is_ok())),
        ("thinking", template.is_some_and(thinks)),
        ("insert", InfillMarkers::of(file.metadata(), &Tokenizer::from_metadata(file.metadata())?).is_ok()),
    ];
    Ok(all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect())
}
