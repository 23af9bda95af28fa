//! DeepSeek's latent attention. Every head's key and value are products of one short vector, the latent, so only that is
//! cached, with one rotated key that all heads share. Each head's key matrix is applied to its query instead, and its
//! value matrix to the weighted sum of latents.

use std::sync::Arc;

use half::f16;

use super::{Body, Output, Site};
use crate::cpu::{
    Activations, AttentionShape, BLOCK, Buffer, Cpu, Forms, HeadLayout, KV_BLOCK, KvCache, KvType, LONGEST_LATENT,
    Mask, Matrix, Pairing, Write,
};
use crate::gguf::{TensorInfo, TensorType};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm, copy_row};
use crate::model::pass::{Memory, Pass};
use crate::model::rope::{QueryGrowth, RopeSpec};
use crate::model::state::{Blanks, Rewind, State};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct LatentSpec {
    pub heads: usize,
    /// The length of the vector that queries are made from, if they are not made straight from the input.
    pub query_rank: Option<usize>,
    pub latent: usize,
    /// The part of a head's query that does not rotate. The part that does comes after it.
    pub still: usize,
    pub value_size: usize,
    pub rope: RopeSpec,
    pub score_scale: f32,
    pub query_growth: Option<QueryGrowth>,
}

impl LatentSpec {
    pub fn read(keys: Keys<'_>) -> Result<Self> {
        // Before the converter split the matrix of keys and values, it gave a head's sizes under the usual keys.
        let size = |key: &str| keys.optional_size(&format!("{key}_mla"))?.map_or_else(|| keys.size(key), Ok);
        let (key_size, value_size) = (size("attention.key_length")?, size("attention.value_length")?);
        let (rope, latent) = (RopeSpec::scaled(keys, key_size)?, keys.size("attention.kv_lora_rank")?);
        let (still, rotated) = (key_size - rope.width, rope.width);
        let is_whole = |len: usize| len > 0 && len.is_multiple_of(BLOCK);
        if !is_whole(still) || !is_whole(latent) || !rotated.is_multiple_of(16) || latent + rotated > LONGEST_LATENT {
            return Err(Error::Unsupported(format!(
                "latent attention needs a latent and an unrotated key that are multiples of {BLOCK}, a rotated key that \
                 is a multiple of 16, and at most {LONGEST_LATENT} values to cache; this file has {latent}, {still} and \
                 {rotated}"
            )));
        }
        Ok(Self {
            heads: keys.size("attention.head_count")?,
            query_rank: keys.optional_size("attention.q_lora_rank")?.filter(|_| !keys.of_layer(0).has_tensor("attn_q")),
            latent,
            still,
            value_size,
            rope,
            score_scale: 1.0 / (key_size as f32).sqrt(),
            query_growth: QueryGrowth::read(keys)?,
        })
    }

    /// The length of what is cached for a position, and of a query once the key matrix is in it.
    fn entry(&self) -> usize {
        self.latent + self.rope.width
    }

    fn query_size(&self) -> usize {
        self.still + self.rope.width
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Latent> {
        let (width, query_rows) = (loader.width, self.heads * self.query_size());
        let (query, query_expansion) = match self.query_rank {
            None => (loader.matrix("attn_q", &[width, query_rows])?, None),
            Some(rank) => (
                loader.linear("attn_q_a", &[width, rank])?,
                Some((loader.norm("attn_q_a_norm", rank)?, loader.matrix("attn_q_b", &[rank, query_rows])?)),
            ),
        };
        let [keys, values] = self.load_head_matrices(loader)?.map(Matrix::by_head);
        Ok(Latent {
            spec: self,
            angles: loader.rope(Some(self.rope))?.0,
            query,
            entry: loader.linear("attn_kv_a_mqa", &[width, self.entry()])?,
            latent_norm: loader.norm("attn_kv_a_norm", self.latent)?,
            query_expansion,
            keys,
            values,
            output: loader.linear("attn_output", &[self.heads * self.value_size, width])?,
        })
    }

    /// For each head, the matrix from a query to the latent's space, and the one from there to a value.
    fn load_head_matrices(&self, loader: &mut Loader<'_>) -> Result<[Matrix; 2]> {
        const JOINED: &str = "attn_kv_b";
        let Self { heads, latent, still, value_size, .. } = *self;
        if loader.keys.has_tensor("attn_k_b") {
            // Some converters keep the joined tensor too.
            loader.skip(JOINED);
            // ik_llama.cpp's puts the heads' rows in one dimension.
            let mut by_head = |name: &str, depth: usize, rows: usize| {
                let is_flat = loader.keys.tensor(name)?.dims().len() == 2;
                let dims = if is_flat { [depth, rows * heads, 1] } else { [depth, rows, heads] };
                let tensor = loader.tensor(name, &dims)?.reshaped(&[depth, rows, heads])?;
                loader.matrix_of(tensor, 0..rows)
            };
            return Ok([by_head("attn_k_b", still, latent)?, by_head("attn_v_b", latent, value_size)?]);
        }
        // The joined tensor has each head's key rows and then its value rows. The former are needed transposed, which
        // quantised blocks cannot be, so they become halves.
        let rows = still + value_size;
        let (tensor, joined) = (loader.any_tensor(JOINED)?, loader.values(JOINED, &[latent, heads * rows])?);
        let transposed = (0..heads * latent * still).flat_map(|at| {
            let (head, row, column) = (at / (latent * still), at / still % latent, at % still);
            f16::from_f32(joined[(head * rows + column) * latent + row]).to_le_bytes()
        });
        let info = TensorInfo::new(tensor.name().replace(JOINED, "attn_k_b"), &[still, latent, heads], TensorType::F16);
        Ok([
            loader.matrix_of(info.with_bytes(transposed.collect())?, 0..latent)?,
            loader.matrix_of(tensor.reshaped(&[latent, rows, heads])?, still..rows)?,
        ])
    }
}

pub struct Latent {
    spec: LatentSpec,
    /// Which of the pass's tables of angles it takes.
    angles: usize,
    /// Makes the queries, or the vector that `query_expansion` makes them from.
    query: Matrix,
    /// Makes the latent, and after it the key that rotates.
    entry: Matrix,
    latent_norm: Norm,
    query_expansion: Option<(Norm, Matrix)>,
    keys: Matrix,
    values: Matrix,
    output: Matrix,
}

impl Latent {
    fn layout(&self, ty: KvType) -> HeadLayout {
        HeadLayout { ty, size: self.spec.entry(), latent: Some(self.spec.latent) }
    }

    /// Multiplies the start of each head in `rows`, where heads are `stride` apart, by that head's matrix. The result
    /// has all the tokens of one head, and then those of the next.
    fn by_head(
        &self,
        cpu: &mut Cpu,
        input: &mut Activations,
        rows: (&[f32], usize),
        matrix: &Matrix,
        out: &mut Buffer,
    ) {
        let ((rows, stride), heads) = (rows, self.spec.heads);
        let tokens = rows.len() / (heads * stride);
        input.reset_by_expert(matrix.depth(), (0..heads).map(|head| (head, tokens)), Matrix::forms([matrix]));
        cpu.fill(input, |slot, out| {
            out.copy_from_slice(&rows[(slot % tokens * heads + slot / tokens) * stride..][..out.len()]);
        });
        cpu.project(input, Write::Replace, [(Some(matrix), out)]);
    }
}

impl Body for Latent {
    fn matrices(&self) -> Vec<&Matrix> {
        let expansion = self.query_expansion.iter().map(|(_, matrix)| matrix);
        [&self.query, &self.entry]
            .into_iter()
            .chain(expansion)
            .chain([&self.keys, &self.values, &self.output])
            .collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        let expansion = self.query_expansion.iter_mut().map(|(_, matrix)| matrix);
        let last = [&mut self.keys, &mut self.values, &mut self.output];
        [&mut self.query, &mut self.entry].into_iter().chain(expansion).chain(last).collect()
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms([&self.query, &self.entry])
    }

    /// Appends to the caches, and leaves the product of `query` in `memory.wide`.
    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
        let (cpu, Memory { input, wide, narrow: [entries, _], angles, .. }) = (&mut *pass.cpu, &mut *pass.memory);
        cpu.enter("attn_qkv");
        cpu.project(input, Write::Replace, [(Some(&self.query), wide), (Some(&self.entry), entries)]);
        cpu.enter("kv_store");
        let (floats, angles) = (cpu.floats(), &angles[self.angles]);
        cpu.store_kv(pass.batch.states_mut::<KvCache>(site.sublayer), [entries, entries], |row, _, entry, _| {
            let (latent, key) = entry.split_at_mut(self.spec.latent);
            self.latent_norm.apply(floats, latent);
            floats.rotate(Pairing::Adjacent, key, angles.row(row));
        })
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Output<'_> {
        let (cpu, batch, spec) = (&mut *pass.cpu, &pass.batch, &self.spec);
        let Memory { hidden, wide, branch, spare, angles, .. } = &mut *pass.memory;
        let (floats, angles, tokens, heads) = (cpu.floats(), &angles[self.angles], batch.rows(), spec.heads);
        cpu.enter("attn_absorb");
        if let Some((norm, expansion)) = &self.query_expansion {
            hidden.reset(expansion.depth(), tokens, Matrix::forms([expansion]));
            cpu.fill(hidden, |row, out| copy_row(floats, wide, row, Some(norm), out));
            cpu.project(hidden, Write::Replace, [(Some(expansion), &mut *wide)]);
        }
        self.by_head(cpu, hidden, (wide, spec.query_size()), &self.keys, spare);
        cpu.map_rows(branch.resized(tokens * heads * spec.entry()), spec.entry(), |index, query| {
            let (row, head) = (index / heads, index % heads);
            let (absorbed, rotated) = query.split_at_mut(spec.latent);
            absorbed.copy_from_slice(&spare[(head * tokens + row) * spec.latent..][..spec.latent]);
            rotated.copy_from_slice(&wide[index * spec.query_size() + spec.still..][..spec.rope.width]);
            floats.rotate(Pairing::Adjacent, rotated, angles.row(row));
            floats.scale(
                query,
                spec.score_scale * spec.query_growth.map_or(1.0, |growth| growth.at(batch.position(row))),
            );
        });

        cpu.enter("attention");
        let shape =
            AttentionShape { heads, size: spec.entry(), sinks: None, query_stride: spec.entry(), selection: None };
        cpu.attend(shape, batch.states::<KvCache>(site.sublayer), branch, spare);

        cpu.enter("attn_output");
        self.by_head(cpu, hidden, (spare, spec.latent), &self.values, wide);
        cpu.fill(hidden.reset(self.output.depth(), tokens, Matrix::forms([&self.output])), |row, out| {
            for (head, out) in out.chunks_exact_mut(spec.value_size).enumerate() {
                copy_row(floats, wide, head * tokens + row, None, out);
            }
        });
        Output::Product(&self.output)
    }

    fn lend<'a>(&'a self, _: &mut Lending<'a>) -> Result<LentBody, Declined> {
        Err("latent attention")
    }

    fn rewind(&self) -> Option<Rewind> {
        Some(Rewind::Anywhere)
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        Some(Box::new(KvCache::new(self.layout(blanks.kv_type), 1, Mask::Causal, Arc::clone(&blanks.pages))))
    }

    fn state_bytes(&self, tokens: usize, _batch: usize, kv_type: KvType) -> u64 {
        tokens.div_ceil(KV_BLOCK) as u64 * self.layout(kv_type).bytes() as u64
    }
}
