//! llama.cpp's `/infill`, which editors use to fill a gap in a file.

use serde::Deserialize;
use serde_json::{Value, json};

use super::dialect::Question;
use super::error::ApiResult;
use super::fields::{Fields, sampling, schema};
use super::reply::{Reply, Summary, Update};
use crate::{Event, FinishReason, Prompt, Request};

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    filename: String,
    text: String,
}

pub fn infill(fields: &mut Fields) -> ApiResult<Question> {
    // The prompt is the part of the cursor's line that is already there.
    let prefix = fields.required::<String>("input_prefix")? + &fields.optional::<String>("prompt")?.unwrap_or_default();
    let files: Vec<File> = fields.optional("input_extra")?.unwrap_or_default();
    let files = files.into_iter().map(|file| (file.filename, file.text)).collect();
    let mut request = Request::new(Prompt::Infill { prefix, suffix: fields.required("input_suffix")?, files });
    sampling::read_into(&mut request, fields)?;
    // To llama.cpp, -1 is no seed.
    request.sampling.seed = request.sampling.seed.filter(|&seed| seed != u64::MAX);
    request.schema = schema::take(fields)?;
    let streams = fields.optional("stream")?.unwrap_or(false);
    Ok(Question::one(request, streams, InfillReply { streams, ..InfillReply::default() }))
}

#[derive(Default)]
struct InfillReply {
    model: String,
    streams: bool,
    unsent: String,
    summary: Summary,
}

impl Reply for InfillReply {
    fn open(&mut self, model: &str) -> Vec<Value> {
        model.clone_into(&mut self.model);
        Vec::new()
    }

    fn update(&mut self, update: Update) -> ApiResult<Vec<Value>> {
        let texts =
            update.events.into_iter().filter_map(|event| if let Event::Text(text) = event { Some(text) } else { None });
        self.unsent.extend(texts);
        self.summary = update.summary.unwrap_or_default();
        if !self.streams || self.unsent.is_empty() {
            return Ok(Vec::new());
        }
        Ok(vec![
            json!({ "content": std::mem::take(&mut self.unsent), "stop": false, "tokens_predicted": update.written }),
        ])
    }

    fn finish(&mut self) -> ApiResult<Vec<Value>> {
        let Summary { reason, usage, stop_string, times } = &self.summary;
        let stop_type = match stop_string {
            _ if *reason == FinishReason::Length => "limit",
            Some(_) => "word",
            None => "eos",
        };
        let mut timings = json!({ "cache_n": usage.cached_tokens });
        let read = usage.prompt_tokens - usage.cached_tokens;
        for (phase, tokens, time) in
            [("prompt", read, times.reading), ("predicted", usage.completion_tokens, times.writing)]
        {
            let seconds = time.as_secs_f64();
            timings[format!("{phase}_n")] = tokens.into();
            timings[format!("{phase}_ms")] = (seconds * 1e3).into();
            timings[format!("{phase}_per_second")] = if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }.into();
        }
        Ok(vec![json!({
            "content": self.unsent,
            "model": self.model,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": stop_string.as_deref().unwrap_or_default(),
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": false,
            "timings": timings,
        })])
    }
}
