//! The flags that say how tokens are drawn and where an answer ends.

use std::str::FromStr;

use widelane::{Request, SamplerOptions, Sampling};

use crate::output::Outcome;

/// A flag's help, for a setting that the model's file may have a default for.
fn with_defaults(help: &str, fallback: impl std::fmt::Display) -> String {
    format!("{help} [default: the model's own, or else {fallback}]")
}

/// A whole number, or -1, which is how other programs' users leave it unset.
#[derive(Clone, Copy)]
struct OrUnset<T>(Option<T>);

impl<T: FromStr> FromStr for OrUnset<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text != "-1").then(|| text.parse()).transpose().map(Self).map_err(|_| "expected a whole number, or -1")
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in the answer; -1 is no limit [default: until the context is full]
    #[arg(short = 'n', long, aliases = ["n-predict", "predict"], allow_negative_numbers = true)]
    max_tokens: Option<OrUnset<usize>>,
    #[arg(long, visible_alias = "temperature", help = with_defaults("Temperature; 0 is greedy", SamplerOptions::default().temperature))]
    temp: Option<f32>,
    #[arg(long, help = with_defaults("Keep this many of the likeliest tokens; 0 keeps all", SamplerOptions::default().top_k))]
    top_k: Option<usize>,
    #[arg(long, help = with_defaults("Keep the likeliest tokens that make up this share", SamplerOptions::default().top_p))]
    top_p: Option<f32>,
    #[arg(long, help = with_defaults("Drop tokens less likely than this share of the likeliest", SamplerOptions::default().min_p))]
    min_p: Option<f32>,
    #[arg(long, alias = "repetition-penalty", help = with_defaults("Above 1, recent tokens become less likely", SamplerOptions::default().repeat_penalty))]
    repeat_penalty: Option<f32>,
    /// The same seed gives the same answer on any machine; -1 takes a random one [default: random]
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<OrUnset<u64>>,
    /// End the answer before this text; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl SamplingFlags {
    /// Call this before the model is loaded, so that a bad value is refused at once and not after a download.
    pub fn apply_to(&self, mut request: Request) -> Outcome<Request> {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temp;
        sampling.top_k = self.top_k;
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.repeat_penalty = self.repeat_penalty;
        sampling.seed = self.seed.and_then(|seed| seed.0);
        sampling.check()?;
        request.max_tokens = self.max_tokens.and_then(|count| count.0);
        (request.sampling, request.stops) = (sampling, self.stop.clone());
        Ok(request)
    }
}
