//! The fields that say how tokens are drawn and where the answer ends.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{Fields, read};
use crate::{Request, Sampling};

const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 1024;

pub fn read_into(request: &mut Request, fields: &mut Fields) -> ApiResult<()> {
    request.sampling = sampling(fields)?;
    request.max_tokens = max_tokens(fields)?;
    request.stops = stops(fields)?;
    request.stop_tokens = fields.optional("stop_token_ids")?.unwrap_or_default();
    Ok(())
}

fn sampling(fields: &mut Fields) -> ApiResult<Sampling> {
    let mut sampling = Sampling {
        temperature: fields.optional("temperature")?,
        // Both 0 and -1 are in use for no limit.
        top_k: fields.integer("top_k")?.map(|count| count.try_into().unwrap_or(0)),
        top_p: fields.optional("top_p")?,
        min_p: fields.optional("min_p")?,
        repeat_penalty: fields.optional("repeat_penalty")?,
        repeat_window: fields.integer("repeat_last_n")?.map(|count| count.try_into().unwrap_or(usize::MAX)),
        presence_penalty: fields.optional("presence_penalty")?.unwrap_or(0.0),
        frequency_penalty: fields.optional("frequency_penalty")?.unwrap_or(0.0),
        logit_bias: fields.take("logit_bias").map_or(Ok(Vec::new()), logit_bias)?,
        ignore_end: fields.optional("ignore_eos")?.unwrap_or(false),
        // A negative seed stands for the unsigned number with the same bits.
        seed: fields.integer("seed")?.map(|seed| seed as u64),
    };
    // vLLM's penalty has no window. Beside OpenAI's penalties it has theirs, since the sampler has one for all three.
    if let Some(penalty) = fields.optional("repetition_penalty")?.filter(|_| sampling.repeat_penalty.is_none()) {
        sampling.repeat_penalty = Some(penalty);
        if sampling.presence_penalty == 0.0 && sampling.frequency_penalty == 0.0 {
            sampling.repeat_window.get_or_insert(usize::MAX);
        }
    }
    Ok(sampling)
}

/// OpenAI's map from ids to biases, or llama.cpp's list of pairs. In either, `false` forbids the token.
fn logit_bias(given: Value) -> ApiResult<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, Value> = match given {
        Value::Array(_) => read::<Vec<_>>("logit_bias", given)?.into_iter().collect(),
        _ => read("logit_bias", given)?,
    };
    let number = |bias: Value| if bias == false { Ok(f32::NEG_INFINITY) } else { read("logit_bias", bias) };
    biases.into_iter().map(|(id, bias): (u32, Value)| Ok((id, number(bias)?))).collect()
}

fn max_tokens(fields: &mut Fields) -> ApiResult<Option<usize>> {
    let mut limit = None;
    for name in ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "num_predict"] {
        let given = match fields.integer(name)? {
            // llama.cpp and ollama have -1 for no limit and -2 for the end of the context, which here are the same.
            None | Some(-2 | -1) => None,
            Some(..0) => return Err(ApiError::field(name, "give 0 or more, or -1 for no limit")),
            Some(count) => Some(count.try_into().unwrap_or(usize::MAX)),
        };
        limit = limit.or(given);
    }
    Ok(limit)
}

fn stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let name = if fields.has("stop") { "stop" } else { "stop_sequences" };
    let stops: Vec<String> = match fields.take(name) {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(stops) => read(name, stops)?,
    };
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(ApiError::field(name, format!("give at most {MOST_STOPS} strings of {LONGEST_STOP} bytes")));
    }
    Ok(stops)
}
