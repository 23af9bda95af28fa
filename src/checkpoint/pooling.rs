//! How sentence-transformers says that a model's rows become one embedding.

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::{Checkpoint, unsupported};
use crate::Result;

const MODULES: &str = "modules.json";
const SETTINGS: &str = "1_Pooling/config.json";
pub(super) const FILES: [&str; 2] = [MODULES, SETTINGS];

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
}

/// GGUF's `pooling_type`, if the checkpoint states one.
pub(super) fn read(checkpoint: &Checkpoint) -> Result<Option<usize>> {
    let modules: Vec<Module> = checkpoint.optional_json(MODULES)?.unwrap_or_default();
    let classes = || modules.iter().filter_map(|module| module.class.rsplit('.').next());
    if !classes().any(|class| class == "Pooling") {
        return Ok(None);
    }
    if let Some(other) = classes().find(|class| !["Transformer", "Pooling", "Normalize"].contains(class)) {
        return Err(unsupported(format!("an embedder with a {other} module")));
    }
    let settings: Map<String, Json> = checkpoint.json(SETTINGS)?;
    let switches =
        settings.iter().filter(|(_, on)| **on == true).filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match Vec::from_iter(switches.chain(settings.get("pooling_mode").and_then(Json::as_str)))[..] {
        ["mean" | "mean_tokens"] => Ok(Some(1)),
        ["cls" | "cls_token"] => Ok(Some(2)),
        ["lasttoken"] => Ok(Some(3)),
        ref modes => {
            Err(unsupported(format!("an embedder whose pooling is {modes:?}, and not mean, cls or lasttoken")))
        }
    }
}
