//! Models: loading, sequences, and forward passes.

mod architecture;
mod blocks;
mod describe;
mod loader;
mod memory;
mod network;
mod options;
mod pass;
mod placement;
pub mod report;
mod sequence;
pub(crate) mod stored;
mod support;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub use memory::MemoryNeed;
pub use options::LoadOptions;
pub use pass::{Logits, Step};
pub use sequence::Sequence;

use self::network::Network;
use self::pass::{Batch, Memory, Part, Pass};
use self::sequence::LayerState;
use crate::cpu::{Choice, Cpu, Dispatch, Limits, PagePool, Phase, Profile, Run, Threads, pack_matrices};
use crate::gguf::Gguf;
use crate::text::{ChatTemplate, Tokenizer};
use crate::{Error, Result};

/// A loaded model and the threads that run it. It can be shared between threads; their passes take turns.
pub struct Model {
    file: Gguf,
    network: Network,
    context: usize,
    options: LoadOptions,
    pages: Arc<PagePool>,
    empty_states: Vec<LayerState>,
    loops: Choice,
    tokenizer: OnceLock<Tokenizer>,
    runner: Mutex<Runner>,
}

/// What one pass at a time may use.
struct Runner {
    cpu: Cpu,
    dispatch: Dispatch,
    memory: Memory,
    parts: Vec<Part>,
}

impl Model {
    /// Loads a GGUF file. [`import::resolve`](crate::import::resolve) finds the file for a name on the hub.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let mut dispatch = Dispatch::new(options.isa, options.time_kernels, crate::os::cache_dir())?;
        let file = Gguf::open(path.as_ref())?;
        let mut network = Network::describe(&file, &mut dispatch)?;
        let (floats, loops) = dispatch.floats();
        let threads = options.threads.map_or_else(Threads::detect, Threads::exactly);
        let mut cpu = Cpu::new(threads, floats)?;
        let budget = placement::place(&mut network, options, (&mut cpu, &mut dispatch))?;
        if budget.context > network.trained_context {
            tracing::warn!("the model was trained on at most {} tokens of context", network.trained_context);
        }
        tracing::debug!("{threads:?}, a context of {}, float loops on {}", budget.context, loops.isa);
        for matrix in network.host_matrices() {
            let (name, ty) = (matrix.tensor().name(), matrix.tensor().ty());
            let [prefill, decode] =
                Phase::ALL.map(|phase| report::kernel_name(ty, phase, dispatch.choice(ty, phase).isa));
            tracing::debug!("{name}: {prefill}, {decode}");
        }
        pack_within(&mut cpu, &mut network, budget.for_weights)?;

        let pages = Arc::default();
        Ok(Self {
            empty_states: network.empty_states(options.kv_type, &pages),
            file,
            network,
            context: budget.context,
            options: options.clone(),
            pages,
            loops,
            tokenizer: OnceLock::new(),
            runner: Mutex::new(Runner { cpu, dispatch, memory: Memory::default(), parts: Vec::new() }),
        })
    }

    /// The file's metadata and tensors.
    pub fn file(&self) -> &Gguf {
        &self.file
    }

    /// The file's tokenizer, built on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer);
        }
        let tokenizer = Tokenizer::from_metadata(self.file.metadata())?;
        if tokenizer.len() > self.vocabulary() {
            let (path, listed, rows) = (self.file.path().display(), tokenizer.len(), self.vocabulary());
            return Err(Error::BadModel(format!("{path} lists {listed} tokens but has embeddings for {rows}")));
        }
        Ok(self.tokenizer.get_or_init(|| tokenizer))
    }

    /// The file's chat template.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        ChatTemplate::from_metadata(self.file.metadata())
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.network.vocabulary()
    }

    /// The most tokens that a sequence can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The options that the model was loaded with.
    pub fn options(&self) -> &LoadOptions {
        &self.options
    }

    /// An empty sequence.
    pub fn sequence(&self) -> Sequence {
        let (layers, pages) = (self.empty_states.clone(), Arc::clone(&self.pages));
        Sequence { tokens: Vec::new(), layers, device: None, pages, torn: false }
    }

    /// Appends each step's tokens to its sequence, in passes of at most [`LoadOptions::batch`] tokens, and replaces
    /// `logits` by the wanted rows in order. A row's bits depend only on the tokens of its own sequence.
    ///
    /// Invalid steps are refused before anything changes. After any other error, discard the sequences.
    pub fn forward(&self, steps: &mut [Step<'_>], logits: &mut Vec<f32>) -> Result<()> {
        steps.iter().try_for_each(|step| self.check(step))?;
        let wanted_from = |step: &Step<'_>| match step.logits {
            Logits::None => step.tokens.len(),
            Logits::Last => step.tokens.len().saturating_sub(1),
            Logits::All => 0,
        };
        let rows: usize = steps.iter().map(|step| step.tokens.len() - wanted_from(step)).sum();
        logits.resize(rows * self.vocabulary(), 0.0);
        let mut logits = logits.as_mut_slice();
        let Runner { cpu, memory, parts, .. } = &mut *self.runner();

        let (mut first_step, mut done) = (0, 0);
        while first_step < steps.len() {
            let mut rows = 0;
            parts.clear();
            for step in &mut steps[first_step..] {
                let tokens = done..step.tokens.len().min(done + self.options.batch - rows);
                let run = Run { first_row: rows, first_position: step.sequence.tokens.len(), tokens: tokens.len() };
                let wanted = tokens.end.saturating_sub(wanted_from(step).max(done));
                (rows, done) = (rows + tokens.len(), if tokens.end < step.tokens.len() { tokens.end } else { 0 });
                step.sequence.torn = true;
                parts.push(Part { run, tokens, wanted });
                if rows == self.options.batch {
                    break;
                }
            }
            let steps = &mut steps[first_step..first_step + parts.len()];
            if rows > 0 {
                let mut pass = Pass { cpu, memory, batch: Batch { steps, parts } };
                let (now, later) = logits.split_at_mut(pass.batch.wanted_rows() * self.vocabulary());
                logits = later;
                pass.cpu.begin_pass(rows);
                let outcome = self.network.forward(&mut pass, now);
                cpu.end_pass();
                outcome?;
            }
            for (step, part) in steps.iter_mut().zip(parts.iter()) {
                step.sequence.tokens.extend_from_slice(&step.tokens[part.tokens.clone()]);
                step.sequence.torn = false;
            }
            first_step += parts.len() - usize::from(done > 0);
        }
        Ok(())
    }

    fn check(&self, step: &Step<'_>) -> Result<()> {
        let needed = step.sequence.tokens.len() + step.tokens.len();
        if !Arc::ptr_eq(&step.sequence.pages, &self.pages) || step.sequence.torn {
            Err(Error::BadInput(
                "the sequence belongs to another model or to a failed pass; start a new one".to_owned(),
            ))
        } else if needed > self.context {
            Err(Error::ContextFull { needed, context: self.context })
        } else if let Some(token) = step.tokens.iter().find(|&&token| token as usize >= self.vocabulary()) {
            Err(Error::BadInput(format!("token id {token} is outside the vocabulary of {}", self.vocabulary())))
        } else {
            Ok(())
        }
    }

    fn runner(&self) -> MutexGuard<'_, Runner> {
        self.runner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The threads in use.
    pub fn threads(&self) -> Threads {
        self.runner().cpu.threads()
    }

    /// The bytes of weights that decoding one token reads.
    pub fn bytes_for_each_token(&self) -> usize {
        self.network.bytes_for_each_token()
    }

    /// Measures this host's memory bandwidth and arithmetic on the model's threads, in about a second.
    pub fn measure_limits(&self) -> Result<Limits> {
        self.runner().cpu.measure_limits(self.network.host_matrices().into_iter())
    }

    /// Runs `work`, recording where the time of its forward passes goes.
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> (T, Profile) {
        self.runner().cpu.replace_profile(Some(Profile::default()));
        let result = work();
        (result, self.runner().cpu.replace_profile(None).unwrap_or_default())
    }
}

/// Packs as many matrices as `bytes` allow. Experts come last, since each of them is read by only some tokens.
fn pack_within(cpu: &mut Cpu, network: &mut Network, mut bytes: u64) -> Result<()> {
    let mut matrices = network.host_matrices_mut();
    // Timing the head against a device has packed it.
    matrices.retain(|matrix| !matrix.is_packed());
    if matrices.is_empty() {
        return Ok(());
    }
    let total: u64 = matrices.iter().map(|matrix| matrix.packed_bytes() as u64).sum();
    if total > bytes {
        matrices.sort_by_key(|matrix| matrix.experts());
        matrices.retain(|matrix| bytes.checked_sub(matrix.packed_bytes() as u64).map(|left| bytes = left).is_some());
    }
    let bar = indicatif::ProgressBar::hidden();
    let started = std::time::Instant::now();
    bar.set_length(matrices.iter().map(|matrix| matrix.packed_bytes() as u64).sum());
    bar.set_style(
        indicatif::ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes}").expect("a valid template"),
    );
    let packed = pack_matrices(cpu, &mut matrices, |bytes| {
        // A load from a warm page cache is over before a bar would help.
        if bar.is_hidden() && started.elapsed().as_secs() >= 1 {
            bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        bar.inc(bytes as u64);
    });
    bar.finish_and_clear();
    packed
}
