//! Models: loading, sequences, and forward passes.

mod batching;
mod blocks;
mod classifier;
mod description;
mod drafting;
pub(crate) mod embedder;
pub(crate) mod families;
mod forward;
mod identity;
mod keys;
mod lending;
mod loader;
mod memory;
mod network;
mod ollama;
mod options;
mod packing;
mod pass;
mod placement;
pub mod report;
mod rope;
mod router;
mod routing;
mod sequence;
mod state;
mod step;
pub(crate) mod stored;
mod streams;
mod sublayer;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

pub use embedder::Embedder;
pub use memory::MemoryNeed;
pub use options::LoadOptions;
pub use sequence::Sequence;
pub use step::{Logits, Step};

use self::drafting::Draft;
use self::network::{Network, Owner};
use self::pass::{Memory, Part};
use self::placement::Placement;
use self::state::{Blanks, Rewind, State};
use crate::cpu::{Choice, Cpu, Dispatch, Limits, PagePool, Phase, Profile, Threads};
use crate::gguf::Gguf;
use crate::text::{ChatTemplate, Tokenizer};
use crate::{Error, Result};

/// A loaded model and the threads that run it. It can be shared between threads; their passes take turns.
pub struct Model {
    file: Gguf,
    network: Network,
    placement: Placement,
    draft: Option<Draft>,
    rewind: Rewind,
    looks_ahead: bool,
    context: usize,
    spare_bytes: Option<u64>,
    options: LoadOptions,
    pages: Arc<PagePool>,
    empty_states: Vec<Option<Box<dyn State>>>,
    loops: Choice,
    tokenizer: OnceLock<Tokenizer>,
    runner: Arc<SharedRunner>,
}

/// A runner that threads take turns at, and that several models may have in common.
struct SharedRunner {
    /// Whoever is next holds this while it waits, so that a thread which has just had its turn cannot pass it.
    next: Mutex<()>,
    runner: Mutex<Runner>,
}

/// What one pass at a time may use.
struct Runner {
    cpu: Cpu,
    dispatch: Dispatch,
    memory: Memory,
    parts: Vec<Part>,
    /// The pages of the model that `memory` was made for, by which that model is known.
    last_user: Weak<PagePool>,
}

impl Model {
    /// Loads a GGUF file. [`import::resolve`](crate::import::resolve) finds the file for a name on the hub.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::load_as_asked(path.as_ref(), options, options.context)
    }

    /// `asked_context` is the user's, where free memory has settled that of `options`. Only it may change the logits.
    pub(crate) fn load_as_asked(path: &Path, options: &LoadOptions, asked_context: Option<usize>) -> Result<Self> {
        options.check()?;
        crate::heap::fit_address_limit();
        let mut dispatch = Dispatch::new(options.isa, options.time_kernels, crate::os::cache_dir())?;
        let file = Gguf::open(path)?;
        let file = ollama::translated(&file).unwrap_or(file);
        let mut network = Network::open(&file, asked_context, &mut dispatch)?;
        let (floats, loops) = dispatch.floats();
        let threads = options.threads.map_or_else(Threads::detect, Threads::exactly);
        let mut cpu = Cpu::new(threads, floats)?;
        let mut options = network.fitted(options);
        let (placement, mut budget) = placement::place(&mut network, &mut options, &mut cpu)?;
        if budget.context > network.trained_context {
            tracing::warn!("the model was trained on at most {} tokens of context", network.trained_context);
        }
        if network.places.is_some() && network.classifier.as_ref().is_some_and(|it| !it.has_pooler()) {
            tracing::warn!(
                "the file lacks the reranker's pooler, so its scores are not the original's; convert the checkpoint"
            );
        }
        tracing::debug!("{threads:?}, a context of {}, float loops on {}", budget.context, loops.isa);
        for matrix in placement.host_matrices(&network) {
            let (name, ty) = (matrix.tensor().name(), matrix.tensor().ty());
            let [prefill, decode] =
                Phase::ALL.map(|phase| report::kernel_name(ty, phase, dispatch.choice(ty, phase).isa));
            tracing::debug!("{name}: {prefill}, {decode}");
        }
        let on_host = network.matrices_by_owner_mut().filter(|&(owner, _)| !placement.is_on_device(owner));
        packing::pack_within(&mut cpu, on_host.map(|(_, matrix)| matrix).collect(), budget.for_weights)?;
        let draft = Draft::load((&file, &network, &placement), &options, (&mut cpu, &mut dispatch), &mut budget.spare)?;

        let pages = Arc::default();
        let last_user = Arc::downgrade(&pages);
        let runner = Runner { cpu, dispatch, memory: Memory::new(network.width), parts: Vec::new(), last_user };
        Ok(Self {
            empty_states: placement.empty_states(&network, &mut Blanks::new(options.kv_type, Arc::clone(&pages))),
            rewind: network.rewind(),
            looks_ahead: network.looks_ahead(),
            file,
            network,
            placement,
            draft,
            context: budget.context,
            spare_bytes: budget.spare,
            options,
            pages,
            loops,
            tokenizer: OnceLock::new(),
            runner: Arc::new(SharedRunner { next: Mutex::new(()), runner: Mutex::new(runner) }),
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

    /// The length of an embedding, and of a hidden row.
    pub fn width(&self) -> usize {
        self.network.width
    }

    /// The most tokens that a sequence can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The options that the model was loaded with, and the batch as it may have grown.
    pub fn options(&self) -> &LoadOptions {
        &self.options
    }

    /// An empty sequence.
    pub fn sequence(&self) -> Sequence {
        Sequence::of_states(sequence::fork_all(&self.empty_states), Arc::clone(&self.pages))
    }

    /// One sequence's host memory when it holds `tokens` tokens.
    pub(crate) fn state_bytes(&self, tokens: usize) -> u64 {
        let parts = (&self.network, &self.placement);
        let for_draft = self.draft.as_ref().map_or(0, |draft| draft.state_bytes(parts, &self.options, tokens));
        memory::state_bytes(&self.network, &self.placement, &self.options, tokens) + for_draft
    }

    /// What the rest of such a sequence, which a device holds, takes in the host's form.
    pub(crate) fn device_state_bytes(&self, tokens: usize) -> u64 {
        let on_host = |placement| memory::state_bytes(&self.network, placement, &self.options, tokens);
        on_host(&Placement::default()) - on_host(&self.placement)
    }

    /// What loading left for sequences and all else, beside the weights and one pass; `None` if there is no known limit.
    pub(crate) fn spare_bytes(&self) -> Option<u64> {
        self.spare_bytes
    }

    /// Whether a sequence can go back to any earlier length, so that it needs no checkpoints.
    pub(crate) fn keeps_every_position(&self) -> bool {
        self.rewind == Rewind::Anywhere
    }

    /// Whether a sequence cannot go back even to the start of its last pass.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.rewind == Rewind::Never
    }

    /// Whether [`take_back`](Self::take_back) works, which it does not for recurrent state that a device runs.
    pub(crate) fn takes_guesses_back(&self) -> bool {
        let mut recurrent = self.network.sublayers().filter(|sublayer| sublayer.body.rewind() == Some(Rewind::Never));
        recurrent.all(|sublayer| self.placement.place_of(Owner::Sublayer(sublayer.index)).is_none())
    }

    /// Whether a file has draft blocks and nothing else, so that it belongs in [`LoadOptions::draft_file`].
    #[doc(hidden)]
    pub fn is_draft_file(path: &Path) -> Result<bool> {
        Ok(families::holds_only_draft_blocks(keys::Keys::of_file(&Gguf::open(path)?, &Default::default())?))
    }

    /// Whether long passes send weights to a device, so that a prompt is best read in few of them.
    #[cfg(feature = "server")]
    pub(crate) fn streams_weights(&self) -> bool {
        self.placement.streams()
    }

    /// The device's counts since they were last taken, here or by a report. `None` if no device keeps any.
    pub fn take_traffic(&self) -> Option<report::Traffic> {
        self.placement.device.as_ref()?.take_traffic()
    }

    /// Ends this model's threads, and runs its passes on those of `other`, in turn with that model's. Both must have
    /// been loaded with the same threads and instruction set.
    #[cfg(feature = "server")]
    pub(crate) fn share_threads_of(&mut self, other: &Self) {
        self.runner = Arc::clone(&other.runner);
    }

    fn runner(&self) -> MutexGuard<'_, Runner> {
        let _next = self.runner.next.lock().unwrap_or_else(PoisonError::into_inner);
        let mut runner = self.runner.runner.lock().unwrap_or_else(PoisonError::into_inner);
        if runner.last_user.as_ptr() != Arc::as_ptr(&self.pages) {
            (runner.memory, runner.last_user) = (Memory::new(self.network.width), Arc::downgrade(&self.pages));
        }
        runner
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
        self.runner().cpu.measure_limits(self.placement.host_matrices(&self.network))
    }

    /// Runs `work`, recording where the time of its forward passes goes.
    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> (T, Profile) {
        self.runner().cpu.replace_profile(Some(Profile::default()));
        let result = work();
        (result, self.runner().cpu.replace_profile(None).unwrap_or_default())
    }
}
