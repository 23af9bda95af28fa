//! The fields that hold an answer to a JSON schema.

use serde_json::{Value, json};

use super::{Fields, read};
use crate::server::error::{ApiError, ApiResult};

/// The schema, from OpenAI's field or from another server's.
pub fn take(fields: &mut Fields) -> ApiResult<Option<Value>> {
    let mut schemas = Vec::new();
    if let Some(format) = fields.take("response_format") {
        schemas.extend(of_format("response_format", format)?);
    }
    if let Some(outputs) = fields.take("structured_outputs") {
        schemas.extend(structured_outputs(outputs)?);
    }
    for name in ["json_schema", "guided_json", "format"] {
        schemas.extend(fields.take(name).map(|schema| bare_schema(name, schema)).transpose()?.flatten());
    }
    schemas.dedup();
    if schemas.len() > 1 {
        return Err(ApiError::field("response_format", "the request has two different schemas; give one"));
    }
    Ok(schemas.pop())
}

fn any_object() -> Value {
    json!({ "type": "object" })
}

/// The schema of `{"type": "json_schema", ...}` and the like, which is the field `name`.
pub fn of_format(name: &str, mut format: Value) -> ApiResult<Option<Value>> {
    // Responses, Anthropic and llama.cpp have the schema beside the type.
    let places = ["/json_schema/schema", "/schema"];
    let schema = places.into_iter().find_map(|place| format.pointer_mut(place).map(Value::take));
    match (format["type"].as_str(), schema.filter(|schema| !schema.is_null())) {
        (Some("text"), _) => Ok(None),
        (None, None) if format == json!({}) => Ok(None),
        (Some("json_object"), None) => Ok(Some(any_object())),
        (Some("json_object" | "json_schema"), Some(schema)) if schema.is_object() || schema == true => Ok(Some(schema)),
        _ => Err(ApiError::field(name, "give text, json_object, or json_schema with a schema")),
    }
}

/// vLLM's field, which has a key for each kind of constraint.
fn structured_outputs(outputs: Value) -> ApiResult<Option<Value>> {
    let mut outputs: serde_json::Map<String, Value> = read("structured_outputs", outputs)?;
    outputs.retain(|_, value| !value.is_null() && *value != false);
    let (schema, object) = (outputs.remove("json"), outputs.remove("json_object"));
    if !outputs.is_empty() {
        return Err(ApiError::unsupported("structured_outputs", "give only json or json_object"));
    }
    schema.map_or(Ok(object.map(|_| any_object())), |schema| bare_schema("structured_outputs", schema))
}

/// A schema, the text of one as vLLM takes it, or ollama's `json`.
fn bare_schema(name: &str, schema: Value) -> ApiResult<Option<Value>> {
    let schema = match schema.as_str() {
        Some("") => return Ok(None),
        Some("json") => any_object(),
        Some(text) => serde_json::from_str(text).unwrap_or_default(),
        None => schema,
    };
    if schema.is_object() { Ok(Some(schema)) } else { Err(ApiError::field(name, "expected a JSON schema")) }
}
