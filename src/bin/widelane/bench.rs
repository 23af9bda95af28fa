//! `widelane bench`

mod profile;

use std::cell::Cell;
use std::time::Instant;

use clap::Parser;
use serde_json::json;
use widelane::report::Traffic;
use widelane::{Error, Logits, Model, Sequence, Step};

use crate::dispatch_report::verdict::{LACK_OF_MEMORY, MEMORY_REMEDY};
use crate::model_flags::{ModelArgument, ModelFlags, at_least_one};
use crate::output::{Failure, Outcome, print, print_json};

#[derive(clap::Args)]
#[command(after_help = "\
Each figure is the median of the repeats, on arbitrary tokens, with no sampling, speculation or prefix reuse.
Here --context is by default just what the run needs.

Examples:
  widelane bench model.gguf
  widelane bench model.gguf --profile --depth 4096
  widelane bench model.gguf --against \"--kv q8\"")]
pub struct Args {
    #[command(flatten)]
    named: ModelArgument,
    /// Tokens in the prompt; 0 skips prefill
    #[arg(short, long = "prompt-tokens", default_value_t = 512)]
    prompt: usize,
    /// Tokens to decode; 0 skips decode
    #[arg(short = 'n', long = "decode-tokens", default_value_t = 128)]
    decode: usize,
    /// Tokens already in the context when each phase starts
    #[arg(short, long, default_value_t = 0)]
    depth: usize,
    /// How often to repeat each phase
    #[arg(short, long, default_value_t = 3, value_parser = at_least_one)]
    repeats: usize,
    /// Also time passes of these sizes with all their logits, against passes of one token
    #[arg(long, value_delimiter = ',', value_name = "N,...", value_parser = at_least_one)]
    passes: Vec<usize>,
    /// Show where the time goes, beside this host's limits
    #[arg(long)]
    profile: bool,
    /// Alternate with a second configuration: this one with these model flags changed
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    against: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

/// A model, with `depth` tokens read.
struct Subject {
    model: Model,
    start: Sequence,
    /// A device's counts in the latest run of each phase.
    traffic: [Cell<Option<Traffic>>; 2],
}

/// Tokens a second in prefill and in decode, where the phase was run.
type Rates = [Option<f64>; 2];

impl Subject {
    fn new(flags: &ModelFlags, args: &Args) -> Outcome<Self> {
        let longest = args.passes.iter().copied().chain([args.prompt, args.decode, 2]).max().unwrap_or(0);
        let needed = args.depth.saturating_add(longest);
        let mut flags = flags.clone();
        let context = flags.context_or(needed);
        if needed > context {
            return Err(Error::ContextFull { needed, context }.into());
        }
        let model = flags.load()?;
        let mut subject = Self { start: model.sequence(), model, traffic: Default::default() };
        let tokens = subject.tokens(args.depth);
        subject.model.forward(&mut [Step::new(&mut subject.start, &tokens, Logits::None)], &mut Vec::new())?;
        for warm_up in [2, 1] {
            subject.seconds(warm_up, warm_up, Logits::Last)?;
        }
        Ok(subject)
    }

    fn tokens(&self, count: usize) -> Vec<u32> {
        (1..=count).map(|index| (index * 2_654_435_761 % self.model.vocabulary()) as u32).collect()
    }

    /// The time to append `count` tokens, `step` at a time.
    fn seconds(&self, count: usize, step: usize, wanted: Logits) -> Outcome<f64> {
        let (mut sequence, tokens) = (self.start.fork()?, self.tokens(count));
        let mut logits = vec![1.0; self.model.vocabulary() * if wanted == Logits::All { step } else { 1 }];
        let started = Instant::now();
        for tokens in tokens.chunks(step) {
            self.model.forward(&mut [Step::new(&mut sequence, tokens, wanted)], &mut logits)?;
        }
        Ok(started.elapsed().as_secs_f64())
    }

    fn rates(&self, args: &Args) -> Outcome<Rates> {
        let mut rates = [None; 2];
        for (phase, (count, step)) in [(args.prompt, args.prompt), (args.decode, 1)].into_iter().enumerate() {
            if count > 0 {
                self.model.take_traffic();
                rates[phase] = Some(count as f64 / self.seconds(count, step, Logits::Last)?);
                self.traffic[phase].set(self.model.take_traffic());
            }
        }
        Ok(rates)
    }

    /// The cost of a pass of `size` tokens in passes of one, from alternating timings.
    fn pass_cost(&self, size: usize, repeats: usize) -> Outcome<f64> {
        let ratio = |_| Ok(self.seconds(size, size, Logits::All)? / self.seconds(1, 1, Logits::All)?);
        Ok(median((0..8 * repeats).map(ratio).collect::<Outcome<Vec<_>>>()?).unwrap_or(f64::NAN))
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

pub fn main(args: Args) -> Outcome {
    let rival = args.against.as_deref().map(rival_flags).transpose()?;
    let subject = Subject::new(&args.model.with(&args.named), &args)?;
    let rival = rival.map(|flags| Subject::new(&flags, &args)).transpose()?;
    let (mut rounds, mut profile) = (Vec::new(), None);
    if let Some(rival) = &rival {
        // The subject runs before and after its rival; those two runs are the control pair.
        for _ in 0..args.repeats {
            rounds.push([subject.rates(&args)?, rival.rates(&args)?, subject.rates(&args)?]);
        }
    } else {
        rounds = (0..args.repeats).map(|_| subject.rates(&args).map(|rates| [rates; 3])).collect::<Outcome<_>>()?;
    }
    if args.profile {
        let (rates, recorded) = subject.model.profile(|| subject.rates(&args));
        profile = Some(rates.map(|_| recorded)?);
    }
    let limits = subject.model.measure_limits()?;
    let [prefill, decode] = [0, 1].map(|phase| median(rounds.iter().filter_map(|round| round[0][phase])));
    let decode_gb_s = decode.map(|rate| rate * subject.model.bytes_for_each_token() as f64 / 1e9);

    let mut result = json!({
        "prompt_tokens": args.prompt,
        "decode_tokens": args.decode,
        "depth": args.depth,
        "threads": subject.model.threads(),
        "prefill_tok_s": prefill,
        "decode_tok_s": decode,
        "decode_gb_s": decode_gb_s,
        "read_gb_s": limits.read_gb_s,
        "gemm_gmacs": limits.gemm_gmacs,
    });
    let mut text = String::new();
    if let Some(rate) = prefill {
        text += &format!("prefill  {rate:8.1} tokens/s\n");
    }
    if let Some((rate, gb_s)) = decode.zip(decode_gb_s) {
        let limit = limits.read_gb_s;
        text += &format!("decode   {rate:8.1} tokens/s, reading weights at {gb_s:.1} of this host's {limit:.1} GB/s\n");
    }
    for (phase, traffic) in ["prefill", "decode"].into_iter().zip(&subject.traffic) {
        if let Some(traffic) = traffic.get() {
            result["device"][phase] = json!(traffic);
            text += &format!("{phase} on the device: {traffic}\n");
        }
    }
    for &size in &args.passes {
        let cost = subject.pass_cost(size, args.repeats)?;
        result["pass_costs"][size.to_string()] = json!(cost);
        text += &format!("a pass of {size} tokens costs {cost:.2} passes of one\n");
    }
    for (index, phase) in ["prefill", "decode"].into_iter().enumerate().filter(|_| rival.is_some()) {
        let runs = || rounds.iter().filter_map(|round| Some([round[0][index]?, round[1][index]?, round[2][index]?]));
        let Some(ratio) = median(runs().map(|[before, rival, after]| (before + after) / 2.0 / rival)) else { continue };
        let spread = runs().map(|[before, _, after]| (before / after - 1.0).abs()).fold(0.0, f64::max);
        let rate = median(runs().map(|[_, rival, _]| rival));
        result["against"][phase] = json!({ "tok_s": rate, "ratio": ratio, "control_spread": spread });
        let percent = 100.0 * spread;
        text +=
            &format!("{phase}: {ratio:.3} times as fast as the other; a control pair differs by up to {percent:.1}%\n");
    }
    let Some(recorded) = profile else { return if args.json { print_json(&result) } else { print(&text) } };
    let verdicts = match subject.model.dispatch_report()?.faults.iter().find(|it| it.contains(LACK_OF_MEMORY)) {
        Some(fault) => vec![format!("slow: {fault}. {MEMORY_REMEDY}")],
        None => profile::verdicts(&recorded, limits, subject.model.options().kv_type),
    };
    if args.json {
        (result["profile"], result["verdict"]) = (json!(recorded.rows()), json!(verdicts.join("\n")));
        return print_json(&result);
    }
    verdicts.iter().try_for_each(|verdict| print(&format!("verdict: {verdict}\n")))?;
    print(&format!("\n{text}"))?;
    profile::print_rows(&recorded, limits)
}

/// This command line with `flags` appended, which override those given before.
fn rival_flags(flags: &str) -> Outcome<ModelFlags> {
    let words = shlex::split(flags).ok_or_else(|| Failure::Usage("--against has an unclosed quote".to_owned()))?;
    let crate::Command::Bench(args) =
        crate::Cli::parse_from(std::env::args_os().chain(words.into_iter().map(Into::into))).command
    else {
        unreachable!("the command line was that of bench")
    };
    Ok(args.model.with(&args.named))
}
