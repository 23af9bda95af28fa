//! Draft blocks: a few layers that guess the tokens after the next, from the model's own last hidden row.
//!
//! They only guess, so nothing here can change a logit.

mod lookahead;
mod run;

use std::sync::Mutex;

pub use self::lookahead::Lookahead;
use super::families;
use super::keys::{Keys, KeysRead};
use super::loader::{Loader, Norm, Table};
use super::network::Network;
use super::options::LoadOptions;
use super::pass::Memory;
use super::placement::Placement;
use super::sublayer::SublayerSpec;
use crate::cpu::{Buffer, Cpu, Dispatch, Matrix};
use crate::gguf::Gguf;
use crate::{Error, Result};

/// Hidden rows wait until the blocks are asked to guess, or there are this many.
const MOST_WAITING_ROWS: usize = 64;

/// Tensors are named within `scope`, and those in an `Option` are the model's own where that is `None`.
pub struct DraftSpec {
    pub width: usize,
    pub epsilon: f32,
    /// The file's number of the first of the `layers`.
    pub first_block: usize,
    pub layers: Vec<Vec<SublayerSpec>>,
    /// The block that the other tensors belong to, if any.
    pub scope: Option<usize>,
    pub embedding: Option<&'static str>,
    /// The norms of the next token's embedding and of the hidden row, before the two are set side by side.
    pub input_norms: Option<[&'static str; 2]>,
    /// What makes the first layer's input of those.
    pub join: &'static str,
    pub final_norm: Option<&'static str>,
    pub head: Option<&'static str>,
    /// What makes the blocks' own last row into a hidden row for the next guess, where it is not one already.
    pub widen: Option<&'static str>,
}

pub struct Draft {
    /// It has no head, and is given its embeddings.
    network: Network,
    input_norms: Option<[Norm; 2]>,
    join: Matrix,
    final_norm: Norm,
    head: Option<Matrix>,
    widen: Option<Matrix>,
    /// The model's sublayers whose caches it reads. If there are none, it keeps its own, and reads every token.
    borrowed: Vec<usize>,
    /// Only ever taken under the runner's lock.
    scratch: Mutex<Scratch>,
}

#[derive(Default)]
struct Scratch {
    memory: Memory,
    joined: Buffer,
    /// The blocks' last row, and then the hidden row for the next guess.
    row: Buffer,
    logits: Buffer,
}

impl Draft {
    /// Loads the blocks that `options` ask for, and takes their memory from `spare`. A model runs without its own
    /// blocks if they cannot be used, but not without those of a file that was named.
    pub fn load(
        (file, model, placement): (&Gguf, &Network, &Placement),
        options: &LoadOptions,
        (cpu, dispatch): (&mut Cpu, &mut Dispatch),
        spare: &mut Option<u64>,
    ) -> Result<Option<Self>> {
        let mut load = |source: &Gguf| -> Result<Option<Self>> {
            let Some(mut draft) = Self::open(source, (file, model), options, dispatch)? else { return Ok(None) };
            if !draft.borrowed.iter().all(|&sublayer| placement.lets_host_read(sublayer)) {
                return Err(Error::Unsupported("the draft blocks read caches that this plugin keeps to itself".into()));
            }
            let mut matrices = draft.matrices_mut();
            let bytes: u64 = matrices.iter().map(|matrix| matrix.packed_bytes() as u64).sum();
            if spare.is_some_and(|spare| bytes > spare / 2) {
                let megabytes = bytes.div_ceil(1_000_000);
                return Err(Error::BadInput(format!("there is no room for the {megabytes} MB of the draft blocks")));
            }
            cpu.pack(&mut matrices, 1.0, |_| ())?;
            *spare = spare.map(|spare| spare - bytes);
            Ok(Some(draft))
        };
        match &options.draft_file {
            _ if !options.drafts => Ok(None),
            None => {
                Ok(load(file).inspect_err(|why| tracing::warn!("guessing without draft blocks: {why}")).unwrap_or(None))
            }
            Some(path) => {
                let lacking = || Error::BadInput(format!("{} has no draft blocks that widelane runs", path.display()));
                load(&Gguf::open(path)?)?.ok_or_else(lacking).map(Some)
            }
        }
    }

    fn open(
        source: &Gguf,
        (file, model): (&Gguf, &Network),
        options: &LoadOptions,
        dispatch: &mut Dispatch,
    ) -> Result<Option<Self>> {
        let (read, models_read) = (KeysRead::default(), KeysRead::default());
        let keys = Keys::of_file(source, &read)?;
        let Some(spec) = families::describe_draft(keys, Keys::of_file(file, &models_read)?)? else { return Ok(None) };
        let DraftSpec {
            width,
            epsilon,
            first_block,
            layers,
            scope,
            embedding,
            input_norms,
            join,
            final_norm,
            head,
            widen,
        } = spec;
        let (mut loader, vocabulary) =
            (Loader::new(keys, width, epsilon, options.context, dispatch), model.vocabulary());
        let blocks = first_block..first_block + layers.len();
        let layers = Network::load_layers(&mut loader, first_block, layers)?;
        loader.keys = scope.map_or(keys, |block| keys.of_layer(block));

        let embedding = embedding.map(|name| loader.tensor(name, &[model.width, vocabulary])).transpose()?;
        let input_norms = input_norms.map(|names| names.map(|name| loader.norm(name, model.width)));
        let input_norms = input_norms.map(|[first, second]| Ok::<_, Error>([first?, second?])).transpose()?;
        let join = loader.matrix(join, &[2 * model.width, width])?;
        let final_norm = final_norm.map(|name| loader.norm(name, width)).transpose()?;
        let final_norm = final_norm.or_else(|| model.head.as_ref()?.norm.clone());
        let head = head.map(|name| loader.matrix(name, &[width, vocabulary])).transpose()?;
        let widen = widen.map(|name| loader.matrix(name, &[width, model.width])).transpose()?;

        let mut borrowed =
            Vec::from_iter(layers.iter().flatten().filter_map(|sublayer| sublayer.body.borrowed_state()));
        borrowed.sort_unstable();
        borrowed.dedup();
        let network = Network {
            width,
            trained_context: model.trained_context,
            embedding: Table(embedding.unwrap_or(&model.embedding.0).clone()),
            embedding_scale: model.embedding_scale,
            places: None,
            per_layer: None,
            ropes: loader.finish(|block| block.is_none_or(|block| !blocks.contains(&block)))?,
            // Borrowed caches end before the token that is being read.
            rope_lead: usize::from(!borrowed.is_empty()),
            layers,
            final_gate: None,
            head: None,
            classifier: None,
        };
        let final_norm = final_norm.ok_or_else(|| keys.bad("the draft blocks have no final norm"))?;
        let scratch = Mutex::new(Scratch { memory: Memory::new(width), ..Scratch::default() });
        Ok(Some(Self { network, input_norms, join, final_norm, head, widen, borrowed, scratch }))
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        let layers = self.network.matrices_by_owner_mut().map(|(_, matrix)| matrix);
        [&mut self.join].into_iter().chain(layers).chain(&mut self.head).chain(&mut self.widen).collect()
    }

    /// Whether it needs the hidden row of every token, and not only of the last.
    pub fn reads_every_token(&self) -> bool {
        self.borrowed.is_empty()
    }

    /// The file's bytes that one guess reads, beside the head's; and the head's.
    pub fn bytes_for_each_guess(&self, model: &Network) -> (usize, usize) {
        let projections: usize = [&self.join].into_iter().chain(&self.widen).map(Matrix::file_bytes).sum();
        let head = self.head.as_ref().unwrap_or(&model.head().matrix);
        (projections + self.network.bytes_for_each_token(), head.file_bytes())
    }

    /// The most that it adds to a sequence of `tokens`.
    pub fn state_bytes(&self, (model, placement): (&Network, &Placement), options: &LoadOptions, tokens: usize) -> u64 {
        let mirrored = self.borrowed.iter().filter(|&&sublayer| !placement.keeps_state_on_host(sublayer));
        let sublayers = self.network.sublayers().chain(mirrored.map(|&sublayer| model.sublayer(sublayer)));
        let caches: u64 = sublayers.map(|it| it.body.state_bytes(tokens, options.batch, options.kv_type)).sum();
        caches + (tokens.min(options.batch + MOST_WAITING_ROWS) * model.width * size_of::<f32>()) as u64
    }
}
