//! The flags that say how tokens are drawn and where an answer ends.

use widelane::{Request, SamplerOptions, Sampling};

use crate::output::Outcome;

/// A flag's help, for a setting that the model's file may have a default for.
fn with_defaults(help: &str, fallback: impl std::fmt::Display) -> String {
    format!("{help} [default: the model's own, or else {fallback}]")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in the answer [default: until the context is full]
    #[arg(short = 'n', long)]
    max_tokens: Option<usize>,
    #[arg(long, help = with_defaults("Temperature; 0 is greedy", SamplerOptions::default().temperature))]
    temp: Option<f32>,
    #[arg(long, help = with_defaults("Keep this many of the likeliest tokens; 0 keeps all", SamplerOptions::default().top_k))]
    top_k: Option<usize>,
    #[arg(long, help = with_defaults("Keep the likeliest tokens that make up this share", SamplerOptions::default().top_p))]
    top_p: Option<f32>,
    #[arg(long, help = with_defaults("Drop tokens less likely than this share of the likeliest", SamplerOptions::default().min_p))]
    min_p: Option<f32>,
    #[arg(long, help = with_defaults("Above 1, recent tokens become less likely", SamplerOptions::default().repeat_penalty))]
    repeat_penalty: Option<f32>,
    /// The same seed gives the same answer on any machine [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl SamplingFlags {
    /// Call this before the model is loaded, so that a bad value is refused at once and not after a download.
    pub fn apply_to(self, mut request: Request) -> Outcome<Request> {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temp;
        sampling.top_k = self.top_k;
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.repeat_penalty = self.repeat_penalty;
        sampling.seed = self.seed;
        sampling.check()?;
        (request.sampling, request.max_tokens, request.stops) = (sampling, self.max_tokens, self.stop);
        Ok(request)
    }
}
