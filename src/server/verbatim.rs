//! A call's arguments as an object within a reply, with the model's own digits.
//!
//! A tree of JSON would round a number such as a 20-digit id. So the tree holds the arguments' text under a marker, and
//! that text is written out in the marker's place. Only the dialects that repeat none of a client's JSON do so.

use serde::ser::{Error, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use crate::text::ToolCall;

const MARKER: &str = "$verbatim";

pub fn arguments(call: &ToolCall) -> ApiResult<Value> {
    let text = &call.function.arguments;
    serde_json::from_str::<&RawValue>(text).map_err(|_| ApiError::malformed_call())?;
    // In valid JSON a line break is only white space, and it would end a stream's line.
    Ok(json!({ MARKER: text.replace(['\n', '\r'], " ") }))
}

pub fn to_string(reply: &Value) -> String {
    serde_json::to_string(&Unmarked(reply)).expect("what is marked has been checked")
}

struct Unmarked<'a>(&'a Value);

impl Serialize for Unmarked<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match (self.0, self.0[MARKER].as_str()) {
            (_, Some(text)) => serde_json::from_str::<&RawValue>(text).map_err(S::Error::custom)?.serialize(out),
            (Value::Object(fields), _) => out.collect_map(fields.iter().map(|(key, value)| (key, Unmarked(value)))),
            (Value::Array(items), _) => out.collect_seq(items.iter().map(Unmarked)),
            (other, _) => other.serialize(out),
        }
    }
}
