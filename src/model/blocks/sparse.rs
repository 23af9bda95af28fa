//! Attention over the groups of positions that an indexer scores highest.

use std::any::Any;
use std::io::{self, Read};

use super::attention::{Attention, AttentionSpec};
use super::{Body, Output, Site};
use crate::cpu::{Cpu, Floats, Forms, KvCache, KvType, Matrix, Operation, PooledKeys, Selection, Sparsity, Write};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::{Memory, Pass};
use crate::model::rope::Rope;
use crate::model::state::{Access, Blanks, Rewind, State};
use crate::offload::Pieces;
use crate::{Error, Result};

/// A key is pooled on the stack.
const LONGEST_KEY: usize = 512;
/// Each row of a pass has room for this many picks.
const MOST_GROUPS: usize = 1 << 14;
const TENSORS: [&str; 4] = ["indexer.q_proj", "indexer.k_proj", "indexer.q_norm", "indexer.k_norm"];

pub struct SparseSpec {
    attention: AttentionSpec,
    heads: usize,
    size: usize,
    /// `None` where the file gives the layer no groups, so that it sees every position.
    sparsity: Option<Sparsity>,
}

impl SparseSpec {
    pub fn read(keys: Keys<'_>, attention: AttentionSpec) -> Result<Self> {
        const BUDGET: &str = "attention.indexer.top_k";
        let (size, budget) = (keys.size("attention.indexer.key_length")?, keys.size(BUDGET)?);
        if !size.is_multiple_of(16) || size > LONGEST_KEY || attention.rope.is_some_and(|rope| rope.width > size) {
            return Err(Error::Unsupported(format!(
                "an indexer's keys must hold the rope, and be a multiple of 16 up to {LONGEST_KEY}; this file has {size}"
            )));
        }
        let ratio = keys.optional_size("attention.compress_ratios")?;
        if ratio.is_some_and(|ratio| !budget.is_multiple_of(ratio) || budget / ratio > MOST_GROUPS) {
            return Err(keys.bad_key(BUDGET, &format!("is {budget}, and must be up to {MOST_GROUPS} whole groups")));
        }
        let sparsity = ratio.map(|ratio| Sparsity { ratio, groups: budget / ratio });
        Ok(Self { attention, heads: keys.size("attention.indexer.head_count")?, size, sparsity })
    }

    pub fn is_dense(&self) -> bool {
        self.sparsity.is_none()
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Box<dyn Body>> {
        let (Self { attention: spec, heads, size, sparsity }, [query, key, query_norm, key_norm]) = (self, TENSORS);
        let attention = spec.load(loader)?;
        let Some(sparsity) = sparsity else {
            TENSORS.into_iter().for_each(|name| loader.skip(name));
            return Ok(Box::new(attention));
        };
        let (angles, _) = loader.rope(spec.rope)?;
        Ok(Box::new(Sparse {
            attention,
            spec,
            sparsity,
            angles,
            rope: loader.rope_at(angles).clone(),
            query: loader.matrix(query, &[loader.width, heads * size])?,
            key: loader.matrix(key, &[loader.width, size])?,
            query_norm: loader.norm(query_norm, size)?,
            key_norm: loader.norm(key_norm, size)?,
        }))
    }
}

struct Sparse {
    attention: Attention,
    spec: AttentionSpec,
    sparsity: Sparsity,
    /// Which of the pass's tables of angles turns the queries. A key turns as its group's first position does.
    angles: usize,
    rope: Rope,
    query: Matrix,
    key: Matrix,
    query_norm: Norm,
    key_norm: Norm,
}

impl Sparse {
    /// Takes the keys of some tokens, of which the last `guesses` may be taken back.
    fn pool(&self, floats: Floats, state: &mut Indexed, keys: &[f32], guesses: usize) {
        let (size, ratio, first_new) = (state.size, state.ratio, state.len() / state.ratio);
        state.recent.extend_from_slice(keys);
        for group in first_new..state.len() / ratio {
            let (key, angles) = (&mut [0.0; LONGEST_KEY][..size], &mut [0.0; LONGEST_KEY][..self.rope.width()]);
            let members = state.recent[(group - state.first_recent) * ratio * size..].chunks_exact(size).take(ratio);
            members.for_each(|member| floats.add_scaled(key, member, 1.0 / ratio as f32));
            self.key_norm.apply(floats, key);
            self.rope.angles(group * ratio, angles);
            floats.rotate(self.spec.pairing, key, angles);
            state.pooled.set(group, key);
        }
        let settled = (state.len() - guesses) / ratio;
        state.recent.drain(..(settled - state.first_recent) * ratio * size);
        state.first_recent = settled;
    }
}

impl Body for Sparse {
    fn matrices(&self) -> Vec<&Matrix> {
        [&self.query, &self.key].into_iter().chain(self.attention.matrices()).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        [&mut self.query, &mut self.key].into_iter().chain(self.attention.matrices_mut()).collect()
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms(self.attention.inputs().into_iter().flatten().chain([&self.query, &self.key]))
    }

    /// Leaves the indexer's queries in `memory.branch`.
    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
        let Pass { cpu, memory, batch } = pass;
        cpu.enter("indexer");
        let products = [(Some(&self.query), &mut memory.branch), (Some(&self.key), &mut memory.spare)];
        cpu.project(&memory.input, Write::Replace, products);
        for (run, guesses, state) in batch.states_with_guesses::<Indexed>(site.sublayer) {
            let keys = &memory.spare[run.first_row * state.size..][..run.tokens * state.size];
            self.pool(cpu.floats(), state, keys, guesses);
        }
        let caches = batch.states_mut::<Indexed>(site.sublayer).map(|(run, state)| (run, &mut state.cache));
        self.attention.take_in(cpu, memory, caches)
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Output<'_> {
        let Pass { cpu, memory, batch } = pass;
        let (floats, size, sparsity) = (cpu.floats(), self.key.rows(), self.sparsity);
        let (heads, states) = (self.query.rows() / size, || batch.states::<Indexed>(site.sublayer));
        cpu.enter("indexer");
        cpu.map_rows(&mut memory.branch, size, |index, query| {
            self.query_norm.apply(floats, query);
            floats.rotate(self.spec.pairing, query, memory.angles[self.angles].row(index / heads));
        });
        let mut picks = std::mem::take(&mut memory.picks);
        cpu.select((sparsity, heads), states().map(|(run, state)| (run, &state.pooled)), &memory.branch, &mut picks);
        let (caches, selection) =
            (states().map(|(run, state)| (run, &state.cache)), Selection { sparsity, picks: &picks });
        let output = self.attention.attend(cpu, memory, batch, caches, Some(selection));
        memory.picks = picks;
        output
    }

    fn lend<'a>(&'a self, _: &mut Lending<'a>) -> Result<LentBody, Declined> {
        Err("sparse attention")
    }

    fn late_operation(&self) -> Option<Operation> {
        Some(Operation::Indexer)
    }

    fn rewind(&self) -> Option<Rewind> {
        Some(Rewind::Never)
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        let (size, ratio) = (self.key.rows(), self.sparsity.ratio);
        let (cache, pooled) = (self.attention.empty_cache(blanks), PooledKeys::new(size));
        Some(Box::new(Indexed { cache, pooled, recent: Vec::new(), first_recent: 0, size, ratio }))
    }

    fn state_bytes(&self, tokens: usize, batch: usize, kv_type: KvType) -> u64 {
        let keys = tokens / self.sparsity.ratio + tokens.min(batch + self.sparsity.ratio);
        self.attention.state_bytes(tokens, batch, kv_type) + PooledKeys::bytes_for(self.key.rows(), keys) as u64
    }

    fn take_back(&self, _: &mut Cpu, _: &mut Memory, state: &mut dyn State, len: usize) {
        let state: &mut Indexed = (state as &mut dyn Any).downcast_mut().expect("the body made this state");
        state.cache.truncate(len);
        state.recent.truncate((len - state.first_recent * state.ratio) * state.size);
    }
}

/// The stored form is the cache's, then each whole group's key, then each later position's own.
#[derive(Clone)]
struct Indexed {
    cache: KvCache,
    pooled: PooledKeys,
    /// Each position's key as it was before pooling, from the start of the group `first_recent` on.
    recent: Vec<f32>,
    first_recent: usize,
    size: usize,
    ratio: usize,
}

impl Indexed {
    fn len(&self) -> usize {
        self.first_recent * self.ratio + self.recent.len() / self.size
    }
}

impl State for Indexed {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn can_go_back(&self, _len: usize) -> bool {
        false
    }

    fn go_back(&mut self, _len: usize) {
        unreachable!("pooled keys cannot be taken apart");
    }

    fn can_take_back(&self, len: usize) -> bool {
        len / self.ratio >= self.first_recent
    }

    fn bytes_held(&self, tokens: usize, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        let pooled = self.pooled.panels().filter(|&(address, _)| is_unseen(address)).map(|(_, panel)| panel.len());
        (pooled.sum::<usize>() + self.recent.capacity()) * size_of::<f32>() + self.cache.bytes_held(tokens, is_unseen)
    }

    fn pieces(&mut self, _: Access) -> Result<Pieces<'_>> {
        unreachable!("no plugin is offered sparse attention");
    }

    fn store(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        State::store(&self.cache, put)?;
        let whole = self.len() / self.ratio;
        (0..whole).try_for_each(|group| put(bytemuck::cast_slice(&Vec::from_iter(self.pooled.get(group)))))?;
        put(bytemuck::cast_slice(&self.recent[(whole - self.first_recent) * self.ratio * self.size..]))
    }

    fn restore(&mut self, tokens: usize, source: &mut dyn Read) -> io::Result<()> {
        State::restore(&mut self.cache, tokens, source)?;
        let mut key = vec![0.0; self.size];
        for group in 0..tokens / self.ratio {
            source.read_exact(bytemuck::cast_slice_mut(&mut key))?;
            self.pooled.set(group, &key);
        }
        (self.first_recent, self.recent) = (tokens / self.ratio, vec![0.0; tokens % self.ratio * self.size]);
        source.read_exact(bytemuck::cast_slice_mut(&mut self.recent))
    }
}
