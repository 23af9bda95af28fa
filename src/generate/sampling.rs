//! Which way of sampling applies: the user's choices, over the model's defaults, over widelane's.

use super::SamplerOptions;
use crate::gguf::{FromValue, Metadata};

/// The user's choices of how tokens are drawn; [`SamplerOptions`] says what each means. What is `None` is taken from the
/// `general.sampling` keys of the model's file, or else from [`SamplerOptions::default`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens that hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps tokens at least this many times as likely as the likeliest.
    pub min_p: Option<f32>,
    /// Above 1, recent tokens become less likely.
    pub repeat_penalty: Option<f32>,
    /// How many tokens at the end of the prompt and the answer count as recent, for all three penalties. Without it, a
    /// presence or frequency penalty makes them all count the whole answer and none of the prompt.
    pub repeat_window: Option<usize>,
    /// Subtracted from a recent token's logit.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each recent use.
    pub frequency_penalty: f32,
    /// Token ids, and what to add to their logits. Negative infinity forbids a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Forbids the tokens with which the model ends an answer, unless a schema or a call holds it to a grammar.
    pub ignore_end: bool,
    /// The same seed gives the same tokens. `None` takes a random one.
    pub seed: Option<u64>,
}

impl Sampling {
    /// Refuses a value that is out of range, with no need of a model.
    pub fn check(&self) -> crate::Result<()> {
        self.over(&SamplerOptions::default()).validate()
    }

    pub(super) fn penalises_only_the_answer(&self) -> bool {
        self.repeat_window.is_none() && (self.presence_penalty != 0.0 || self.frequency_penalty != 0.0)
    }

    pub(super) fn over(&self, defaults: &SamplerOptions) -> SamplerOptions {
        let default_window = if self.penalises_only_the_answer() { usize::MAX } else { defaults.repeat_window };
        SamplerOptions {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(defaults.repeat_penalty),
            repeat_window: self.repeat_window.unwrap_or(default_window),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            logit_bias: self.logit_bias.clone(),
            seed: self.seed,
        }
    }
}

/// The defaults that a model's file states. A model runs well enough without them, so a bad one is only warned of.
pub(super) fn file_defaults(metadata: &Metadata) -> SamplerOptions {
    let mut defaults = FileDefaults { metadata, options: SamplerOptions::default() };
    defaults.read("temp", |options, value| options.temperature = value);
    defaults.read("top_p", |options, value| options.top_p = value);
    defaults.read("min_p", |options, value| options.min_p = value);
    defaults.read("penalty_repeat", |options, value| options.repeat_penalty = value);
    // In both of these, a negative count stands for no limit.
    defaults.read("top_k", |options, count: i32| options.top_k = count.try_into().unwrap_or(0));
    defaults
        .read("penalty_last_n", |options, count: i32| options.repeat_window = count.try_into().unwrap_or(usize::MAX));
    for key in ["general.sampling.mirostat", "general.sampling.xtc_probability"] {
        if metadata.get(key).and_then(f32::from_value).is_some_and(|value| value != 0.0) {
            tracing::warn!("ignoring the model's {key}: there is no such sampler");
        }
    }
    defaults.options
}

struct FileDefaults<'a> {
    metadata: &'a Metadata,
    options: SamplerOptions,
}

impl<'a> FileDefaults<'a> {
    fn read<T: FromValue<'a>>(&mut self, name: &str, set: impl FnOnce(&mut SamplerOptions, T)) {
        let (key, mut changed) = (format!("general.sampling.{name}"), self.options.clone());
        let checked = self.metadata.optional(&key).and_then(|value| {
            if let Some(value) = value {
                set(&mut changed, value);
            }
            changed.validate()
        });
        match checked {
            Ok(()) => self.options = changed,
            Err(error) => tracing::warn!("ignoring the model's {key}: {error}"),
        }
    }
}
