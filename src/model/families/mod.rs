//! The families of models. Each is a file that says, as plain data, what a GGUF file's keys mean, and beside that how a
//! transformers checkpoint becomes such a file.

mod common;
mod support;

mod bert;
mod deepseek2;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral3;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen4exp;
mod smollm3;

use super::description::Description;
use super::drafting::DraftSpec;
use super::keys::Keys;
use crate::checkpoint::Conversion;
use crate::{Error, Result};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen35::FAMILY,
    qwen4exp::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    smollm3::FAMILY,
    granite::FAMILY,
    phi3::FAMILY,
    mistral3::FAMILY,
    gpt_oss::FAMILY,
    lfm2::FAMILY,
    deepseek2::FAMILY,
    nemotron_h::FAMILY,
    bert::FAMILY,
];

struct Family {
    /// Its values of `general.architecture`, each of which is also the prefix of a file's keys.
    architectures: &'static [&'static str],
    describe: fn(Keys<'_>) -> Result<Description>,
    conversions: &'static [Conversion],
}

/// Fails with one message that lists all that the file needs and this runtime lacks.
pub fn describe(keys: Keys<'_>) -> Result<Description> {
    let Some(family) = FAMILIES.iter().find(|family| family.architectures.contains(&keys.architecture)) else {
        let known: Vec<&str> = FAMILIES.iter().flat_map(|family| family.architectures).copied().collect();
        let lacking = format!("the architecture `{}` (it has {})", keys.architecture, known.join(", "));
        return Err(support::refusal(keys.file, vec![lacking]));
    };
    let description = (family.describe)(keys);
    // A family that gave up part of the way has not read all the keys that it knows.
    let ignored = if description.is_ok() { support::ignored_keys(keys) } else { Vec::new() };
    if ignored.is_empty() && support::has_kernels_for(keys.file) {
        return description;
    }
    Err(support::refusal(keys.file, ignored))
}

/// The draft blocks in a file, for the model whose keys are `model`. The two may be one file. `None` if it has none of
/// a kind that this runtime runs.
pub fn describe_draft(keys: Keys<'_>, model: Keys<'_>) -> Result<Option<DraftSpec>> {
    let (models_architecture, describe): (_, fn(_, _) -> _) = match keys.architecture {
        gemma4::ASSISTANT => ("gemma4", gemma4::describe_assistant),
        own if qwen35::FAMILY.architectures.contains(&own) && qwen35::has_draft_block(keys)? => {
            (keys.architecture, qwen35::describe_draft)
        }
        _ => return Ok(None),
    };
    let width = keys.optional_size("embedding_length_out")?.map_or_else(|| keys.width(), Ok)?;
    if (models_architecture, width) != (model.architecture, model.width()?) {
        return Err(Error::BadInput(format!(
            "the draft blocks in {} are for a {models_architecture} model that is {width} wide, and this {} model is {}",
            keys.file.path().display(),
            model.architecture,
            model.width()?
        )));
    }
    describe(keys, model).map(Some)
}

pub fn holds_only_draft_blocks(keys: Keys<'_>) -> bool {
    let has_no_first_layer = || !keys.file.tensors().iter().any(|tensor| tensor.name().starts_with("blk.0."));
    keys.architecture == gemma4::ASSISTANT || qwen35::has_draft_block(keys).is_ok_and(|has| has && has_no_first_layer())
}

/// Every kind of checkpoint that can be converted.
pub fn conversions() -> Vec<&'static Conversion> {
    FAMILIES.iter().flat_map(|family| family.conversions).collect()
}
