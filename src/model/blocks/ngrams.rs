//! Embeddings of a token's last few tokens, looked up by hashes, and added to each residual stream as far as they suit it.

use std::sync::OnceLock;

use super::fixed_state;
use super::recurrent::convolution_part;
use super::{Body, Output, Site};
use crate::Result;
use crate::cpu::{Convolution, Cpu, Forms, KvType, Matrix, Recurrence, Write, sigmoid};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Table};
use crate::model::pass::{Batch, Memory, Pass};
use crate::model::state::{Blanks, Rewind, State};
use crate::model::streams::StreamNorms;

/// Bounds the convolution, which spans a multiple of the longest n-gram.
const MOST_TOKENS_OR_TAPS: usize = 16;

pub struct NgramsSpec {
    streams: usize,
    /// One for the token, and one for each earlier token of the longest n-gram.
    multipliers: Vec<u64>,
    /// Each head's first row in the table, and its number of rows. The heads of pairs come first, then those of triples.
    heads: Vec<(u64, u64)>,
    row_len: usize,
    /// It stands for all that came before it, and before the sequence.
    end_token: u32,
    taps: usize,
}

impl NgramsSpec {
    pub fn read(keys: Keys<'_>, streams: usize) -> Result<Self> {
        let size = |key: &str| match keys.size(key)? {
            size @ 2..=MOST_TOKENS_OR_TAPS => Ok(size),
            size => Err(keys.bad_key(key, &format!("is {size}, and must be from 2 to {MOST_TOKENS_OR_TAPS}"))),
        };
        let list = |key: &str, len: usize| {
            let list = keys.optional::<Vec<u64>>(key)?.filter(|list| list.len() == len);
            list.ok_or_else(|| keys.bad_key(key, &format!("must list {len} numbers")))
        };
        let tokens = size("ple.ngram_size")?;
        let heads = (tokens - 1) * keys.size("ple.heads_per_ngram")?;
        Ok(Self {
            streams,
            multipliers: list("ple.layer_multipliers", tokens)?,
            heads: list("ple.head_offsets", heads)?.into_iter().zip(list("ple.head_vocab_sizes", heads)?).collect(),
            row_len: keys.size("embedding_length_per_layer_input")?,
            end_token: keys.optional("ple.eos_token_id")?.ok_or_else(|| keys.missing("ple.eos_token_id"))?,
            taps: size("ple.conv_kernel")?,
        })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Ngrams> {
        let table = loader.for_model(|loader| {
            let rows = loader.any_tensor("per_layer_token_embd")?.dims().get(1).copied().unwrap_or(1);
            let fits = |&(first, count): &(u64, u64)| {
                count > 0 && first.saturating_add(count) <= (rows as u64).min(u32::MAX.into())
            };
            if !self.heads.iter().all(fits) {
                return Err(loader
                    .keys
                    .bad_key("ple.head_vocab_sizes", &format!("does not fit a table of {rows} rows")));
            }
            Ok(Table(loader.tensor("per_layer_token_embd", &[self.row_len, rows])?.clone()))
        })?;
        let (depth, channels) = (self.heads.len() * self.row_len, self.streams * loader.width);
        let key = loader.matrix("ple_key", &[depth, channels])?;

        // The taps are an n-gram apart, which is a plain convolution with zeros between them.
        let (step, taps) = (self.multipliers.len(), loader.values("ple_conv1d", &[self.taps, channels])?);
        let spread = |taps: &[f32]| {
            Vec::from_iter((0..=(taps.len() - 1) * step).map(|at| if at % step == 0 { taps[at / step] } else { 0.0 }))
        };
        let taps = Vec::from_iter(taps.chunks_exact(self.taps).flat_map(spread));
        let [key_norms, stream_norms, convolution_norms] =
            ["key", "query", "conv"].map(|name| StreamNorms::load(loader, &format!("ple_norm_{name}"), self.streams));
        let value = loader.matrix("ple_value", &[depth, loader.width])?;
        let convolution = Convolution { silu: true, ..Convolution::new(&taps, channels, convolution_part(channels)) };
        Ok(Ngrams {
            table,
            key,
            value,
            key_norms: key_norms?,
            stream_norms: stream_norms?,
            convolution_norms: convolution_norms?,
            recurrence: Recurrence { convolution, heads: None },
            spec: self,
        })
    }

    /// The table's row for one head of one token.
    fn row_of(&self, batch: &Batch<'_, '_>, row: usize, head: usize) -> u32 {
        let earlier = 1 + head / (self.heads.len() / (self.multipliers.len() - 1));
        let before = (1..).map_while(|back| batch.token_before(row, back).filter(|&token| token != self.end_token));
        let tokens = [batch.token(row)].into_iter().chain(before).chain(std::iter::repeat(self.end_token));
        let terms = self.multipliers[..=earlier].iter().zip(tokens).map(|(by, token)| by.wrapping_mul(token.into()));
        let (first, count) = self.heads[head];
        (first + terms.fold(0, |hash, term| hash ^ term) % count) as u32
    }
}

pub struct Ngrams {
    spec: NgramsSpec,
    /// It can be far larger than memory, and is only read by row.
    table: Table,
    key: Matrix,
    value: Matrix,
    key_norms: StreamNorms,
    stream_norms: StreamNorms,
    convolution_norms: StreamNorms,
    recurrence: Recurrence,
}

impl Ngrams {
    /// Makes `memory.input` each token's rows of the table, side by side.
    fn look_up(&self, pass: &mut Pass<'_, '_>) -> Result<()> {
        let (Pass { cpu, memory, batch }, heads) = (pass, self.spec.heads.len());
        // Asked for together, the rows that are not in the page cache come from the disk at the same time.
        (0..batch.rows() * heads)
            .for_each(|at| self.table.request_row(self.spec.row_of(batch, at / heads, at % heads)));
        let failure = OnceLock::new();
        cpu.fill(
            memory.input.reset(self.key.depth(), batch.rows(), Matrix::forms(self.matrices_in_order())),
            |row, out| {
                for (head, out) in out.chunks_exact_mut(self.spec.row_len).enumerate() {
                    if let Err(error) = self.table.read_row(self.spec.row_of(batch, row, head), out) {
                        let _ = failure.set(error);
                    }
                }
            },
        );
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn matrices_in_order(&self) -> [&Matrix; 2] {
        [&self.key, &self.value]
    }

    /// Replaces each stream's key, in `memory.branch`, by the value in `memory.mixed`, weighed by how the key and the
    /// stream agree.
    fn weigh(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { width, streams, branch, mixed, wide, .. } = memory;
        let (floats, width, all) = (cpu.floats(), *width, self.key.rows());
        cpu.map_rows(wide.resized(branch.len()), all, |row, queries| {
            queries.copy_from_slice(&streams[row * all..][..all]);
            self.stream_norms.apply(floats, queries);
        });
        cpu.map_rows(branch, all, |row, keys| {
            self.key_norms.apply(floats, keys);
            floats.multiply(keys, &wide[row * all..][..all]);
            for terms in keys.chunks_exact_mut(width) {
                let score = terms.iter().sum::<f32>() / (width as f32).sqrt();
                let root = if score == 0.0 { 0.0 } else { score.abs().clamp(1e-6, f32::MAX).sqrt().copysign(score) };
                terms.copy_from_slice(&mixed[row * width..][..width]);
                floats.scale(terms, sigmoid(root));
            }
        });
    }
}

impl Body for Ngrams {
    fn matrices(&self) -> Vec<&Matrix> {
        self.matrices_in_order().into()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        vec![&mut self.key, &mut self.value]
    }

    fn input_forms(&self) -> Forms {
        Forms::default()
    }

    /// Leaves the weighed values in `memory.branch`, and their convolution in `memory.wide`.
    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
        pass.cpu.enter("ngrams");
        self.look_up(pass)?;
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        let products = [(Some(&self.key), &mut memory.branch), (Some(&self.value), &mut memory.mixed)];
        cpu.project(&memory.input, Write::Replace, products);
        self.weigh(cpu, memory);
        let (floats, all) = (cpu.floats(), self.key.rows());
        cpu.map_rows(&mut memory.wide, all, |row, channels| {
            channels.copy_from_slice(&memory.branch[row * all..][..all]);
            self.convolution_norms.apply(floats, channels);
        });
        memory.narrow[0].resized(0);
        fixed_state::advance(&self.recurrence, pass, site);
        Ok(())
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, _: Site<'_>) -> Output<'_> {
        let (floats, Memory { width, streams, branch, wide, .. }) = (pass.cpu.floats(), &mut *pass.memory);
        pass.cpu.map_rows(streams, *width, |index, stream| {
            for addends in [&*branch, &*wide] {
                floats.add_scaled(stream, &addends[index * *width..][..*width], 1.0);
            }
        });
        Output::Added
    }

    fn lend<'a>(&'a self, _: &mut Lending<'a>) -> Result<LentBody, Declined> {
        Err("n-gram embeddings")
    }

    fn rewind(&self) -> Option<Rewind> {
        Some(Rewind::Never)
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        Some(fixed_state::empty_state(&self.recurrence, blanks))
    }

    fn state_bytes(&self, _tokens: usize, _batch: usize, _: KvType) -> u64 {
        (self.recurrence.state_len() * size_of::<f32>()) as u64
    }

    fn take_back(&self, cpu: &mut Cpu, memory: &mut Memory, state: &mut dyn State, len: usize) {
        fixed_state::take_back(&self.recurrence, cpu, memory, state, len);
    }
}
