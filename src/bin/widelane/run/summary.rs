//! What `run` says about an answer, besides its text.

use std::time::Duration;

use serde_json::{Value, json};
use widelane::{Answer, FinishReason};

/// The tokens a second at which the prompt was read and the answer written.
fn rates(answer: &Answer) -> (f64, f64) {
    // The first token comes from the prompt's pass, and the one that ends an answer takes a pass too.
    let passes = answer.ids.len().saturating_sub(usize::from(answer.finish_reason != FinishReason::Stop));
    let read = answer.prompt_tokens - answer.cached_tokens;
    (read as f64 / answer.prefill_time.as_secs_f64(), passes as f64 / answer.decode_time.as_secs_f64().max(1e-9))
}

pub fn log_speed(answer: &Answer) {
    if answer.cached_tokens > 0 {
        tracing::info!("{} tokens of the prompt were cached", answer.cached_tokens);
    }
    let (read, written) = (answer.prompt_tokens - answer.cached_tokens, answer.ids.len());
    let (prefill_rate, decode_rate) = rates(answer);
    tracing::info!("read {read} tokens at {prefill_rate:.1} a second, and wrote {written} at {decode_rate:.1}");
}

/// What `--json` prints. `output` is what would have been streamed.
pub fn of(answer: &Answer, output: &str, load_time: Duration) -> Value {
    let (prefill_rate, decode_rate) = rates(answer);
    json!({
        "text": output,
        "reasoning": answer.reasoning,
        "content": answer.text,
        "ids": answer.ids,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "drafted_tokens": answer.drafted_tokens,
        "accepted_tokens": answer.accepted_tokens,
        "timings": {
            "load_s": load_time.as_secs_f64(),
            "prefill_s": answer.prefill_time.as_secs_f64(),
            "decode_s": answer.decode_time.as_secs_f64(),
            "prefill_tok_s": prefill_rate,
            "decode_tok_s": decode_rate,
        },
    })
}
