//! Grouped-query attention, with optional biases, head norms, an output gate, a window, or another layer's cache.

use std::sync::Arc;

use super::{Body, Output, Site};
use crate::cpu::{
    Activation, AttentionShape, Cpu, Forms, HeadLayout, KV_BLOCK, KvCache, KvType, Mask, Matrix, Pairing, Run,
    Selection, Write,
};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::{Batch, Memory, Pass};
use crate::model::rope::{QueryGrowth, RopeSpec};
use crate::model::state::{Blanks, Rewind, State};
use crate::offload::{abi, sublayers};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub mask: Mask,
    pub rope: Option<RopeSpec>,
    pub pairing: Pairing,
    /// What queries are multiplied by, after their rotation.
    pub score_scale: f32,
    pub query_growth: Option<QueryGrowth>,
    /// Whether each head has a learnt score that takes a share of the softmax, and adds nothing.
    pub has_sinks: bool,
    /// Whether Q, K and V must have biases. They always may.
    pub needs_biases: bool,
    /// Whether each query head and each key head is normalised.
    pub normalises_queries_and_keys: bool,
    /// Whether each value head is normalised, with no weights.
    pub normalises_values: bool,
    /// Whether each query head is followed by rows whose sigmoid multiplies its output.
    pub gates_output: bool,
    pub cache: Cache,
}

/// Where keys and values come from.
#[derive(Clone, Copy)]
pub enum Cache {
    /// From a matrix each.
    Own,
    /// From the keys' matrix: a value starts as the key before its norm.
    OwnFromKeys,
    /// From the cache of an earlier sublayer, of the same shape and mask.
    SharedWith { sublayer: usize },
}

impl AttentionSpec {
    /// Plain causal attention with no rope. The keys that give the head's size end in `suffix`.
    pub fn read(keys: Keys<'_>, suffix: &str, pairing: Pairing) -> Result<Self> {
        let heads = keys.size("attention.head_count")?;
        let kv_heads = keys.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("is {kv_heads}, which does not divide {heads}");
            return Err(keys.bad_key("attention.head_count_kv", &problem));
        }
        let head_size = keys.optional_size(&format!("attention.key_length{suffix}"))?.unwrap_or(keys.width()? / heads);
        let value_size = keys.optional_size(&format!("attention.value_length{suffix}"))?.unwrap_or(head_size);
        if head_size == 0 || !head_size.is_multiple_of(16) || value_size != head_size {
            return Err(Error::Unsupported(format!(
                "attention heads have keys of {head_size} values and values of {value_size}; both must be one multiple \
                 of 16"
            )));
        }
        Ok(Self {
            heads,
            kv_heads,
            head_size,
            mask: Mask::Causal,
            rope: None,
            pairing,
            score_scale: 1.0 / (head_size as f32).sqrt(),
            query_growth: None,
            has_sinks: false,
            needs_biases: false,
            normalises_queries_and_keys: false,
            normalises_values: false,
            gates_output: false,
            cache: Cache::Own,
        })
    }

    /// From one query head to the next.
    fn query_stride(&self) -> usize {
        self.head_size * if self.gates_output { 2 } else { 1 }
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Attention> {
        let (width, query_rows, kv_rows) =
            (loader.width, self.heads * self.query_stride(), self.kv_heads * self.head_size);
        let fused = loader.keys.has_tensor("attn_qkv");
        let matrix = |loader: &mut Loader<'_>, name: &str, first: usize, rows: usize| match fused {
            true => loader.linear_part("attn_qkv", &[width, query_rows + 2 * kv_rows], first..first + rows),
            false => loader.matrix(name, &[width, rows]),
        };
        let bias = |loader: &mut Loader<'_>, name: &str, len: usize| {
            (self.needs_biases || loader.keys.has_tensor(name)).then(|| loader.values(name, &[len])).transpose()
        };
        let norm = |loader: &mut Loader<'_>, name: &str| {
            self.normalises_queries_and_keys.then(|| loader.norm(name, self.head_size)).transpose()
        };
        let query = matrix(loader, "attn_q", 0, query_rows)?;
        let own = match self.cache {
            Cache::SharedWith { .. } => {
                ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|name| loader.skip(name));
                None
            }
            cache => Some(KeysAndValues {
                key: matrix(loader, "attn_k", query_rows, kv_rows)?,
                value: matches!(cache, Cache::Own)
                    .then(|| matrix(loader, "attn_v", query_rows + kv_rows, kv_rows))
                    .transpose()?,
                key_bias: bias(loader, "attn_k.bias", kv_rows)?,
                value_bias: bias(loader, "attn_v.bias", kv_rows)?,
                key_norm: norm(loader, "attn_k_norm")?,
                value_epsilon: self.normalises_values.then_some(loader.epsilon),
            }),
        };
        let (angles, rotated) = loader.rope(self.rope)?;
        Ok(Attention {
            spec: self,
            angles,
            rotated,
            query,
            query_bias: bias(loader, "attn_q.bias", query_rows)?,
            query_norm: norm(loader, "attn_q_norm")?,
            own,
            sinks: self.has_sinks.then(|| loader.values("attn_sinks", &[self.heads])).transpose()?,
            output: loader.linear("attn_output", &[self.heads * self.head_size, width])?,
        })
    }
}

pub struct Attention {
    spec: AttentionSpec,
    /// Which of the pass's tables of angles it takes, and the length of a row there.
    angles: usize,
    rotated: usize,
    query: Matrix,
    query_bias: Option<Vec<f32>>,
    query_norm: Option<Norm>,
    own: Option<KeysAndValues>,
    sinks: Option<Vec<f32>>,
    output: Matrix,
}

struct KeysAndValues {
    key: Matrix,
    value: Option<Matrix>,
    key_bias: Option<Vec<f32>>,
    value_bias: Option<Vec<f32>>,
    key_norm: Option<Norm>,
    /// The ε of the values' norm, if they have one.
    value_epsilon: Option<f32>,
}

impl Attention {
    /// The matrices that read the sublayer's input.
    pub(super) fn inputs(&self) -> [Option<&Matrix>; 3] {
        let own = self.own.as_ref();
        [Some(&self.query), own.map(|own| &own.key), own.and_then(|own| own.value.as_ref())]
    }

    fn layout(&self, ty: KvType) -> HeadLayout {
        HeadLayout::plain(ty, self.spec.head_size)
    }

    pub(super) fn empty_cache(&self, blanks: &Blanks) -> KvCache {
        KvCache::new(self.layout(blanks.kv_type), self.spec.kv_heads, self.spec.mask, Arc::clone(&blanks.pages))
    }

    /// Appends to the caches, and leaves the queries in `memory.wide`.
    pub(super) fn take_in<'a>(
        &self,
        cpu: &mut Cpu,
        memory: &mut Memory,
        caches: impl Iterator<Item = (Run, &'a mut KvCache)>,
    ) -> Result<()> {
        let [query, key, value] = self.inputs();
        let [keys, values] = &mut memory.narrow;
        cpu.enter("attn_qkv");
        cpu.project(&memory.input, Write::Replace, [(query, &mut memory.wide), (key, keys), (value, values)]);
        let Some(own) = &self.own else { return Ok(()) };

        cpu.enter("kv_store");
        let (floats, angles, size) = (cpu.floats(), &memory.angles[self.angles], self.spec.head_size);
        cpu.store_kv(caches, [keys, if value.is_some() { values } else { keys }], |row, head, key, value| {
            for (bias, values) in [(&own.key_bias, &mut *key), (&own.value_bias, &mut *value)] {
                if let Some(bias) = bias {
                    floats.add_scaled(values, &bias[head * size..][..size], 1.0);
                }
            }
            if let Some(norm) = &own.key_norm {
                norm.apply(floats, key);
            }
            if let Some(epsilon) = own.value_epsilon {
                floats.rms_norm(value, None, epsilon);
            }
            floats.rotate(self.spec.pairing, key, angles.row(row));
        })
    }

    pub(super) fn attend<'a>(
        &self,
        cpu: &mut Cpu,
        memory: &mut Memory,
        batch: &Batch<'_, '_>,
        caches: impl Iterator<Item = (Run, &'a KvCache)>,
        selection: Option<Selection<'_>>,
    ) -> Output<'_> {
        let (floats, angles, spec) = (cpu.floats(), &memory.angles[self.angles], &self.spec);
        let (size, query_stride) = (spec.head_size, spec.query_stride());
        cpu.enter("attention");
        cpu.map_rows(&mut memory.wide, self.query.rows(), |row, queries| {
            if let Some(bias) = &self.query_bias {
                floats.add_scaled(queries, bias, 1.0);
            }
            let scale = spec.score_scale * spec.query_growth.map_or(1.0, |growth| growth.at(batch.position(row)));
            for query in queries.chunks_exact_mut(query_stride).map(|head| &mut head[..size]) {
                if let Some(norm) = &self.query_norm {
                    norm.apply(floats, query);
                }
                floats.rotate(spec.pairing, query, angles.row(row));
                floats.scale(query, scale);
            }
        });
        let shape = AttentionShape { heads: spec.heads, size, sinks: self.sinks.as_deref(), query_stride, selection };
        cpu.attend(shape, caches, &memory.wide, &mut memory.mixed);

        let width = self.output.depth();
        cpu.enter("attn_output");
        cpu.fill(memory.hidden.reset(width, batch.rows(), Matrix::forms([&self.output])), |row, out| {
            out.copy_from_slice(&memory.mixed[row * width..][..width]);
            if spec.gates_output {
                let heads = memory.wide[row * self.query.rows()..].chunks_exact(query_stride);
                for (out, head) in out.chunks_exact_mut(size).zip(heads) {
                    floats.gate(Activation::Sigmoid, out, &head[size..]);
                }
            }
        });
        Output::Product(&self.output)
    }
}

impl Body for Attention {
    fn matrices(&self) -> Vec<&Matrix> {
        self.inputs().into_iter().flatten().chain([&self.output]).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        let own = self.own.iter_mut().flat_map(|own| [&mut own.key].into_iter().chain(&mut own.value));
        [&mut self.query].into_iter().chain(own).chain([&mut self.output]).collect()
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms(self.inputs().into_iter().flatten())
    }

    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
        self.take_in(pass.cpu, pass.memory, pass.batch.states_mut::<KvCache>(site.sublayer))
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Output<'_> {
        let caches = pass.batch.states::<KvCache>(self.borrowed_state().unwrap_or(site.sublayer));
        self.attend(pass.cpu, pass.memory, &pass.batch, caches, None)
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let Self { spec, angles, rotated, query, query_bias, query_norm, own, sinks, output } = self;
        let AttentionSpec {
            heads,
            kv_heads,
            head_size,
            mask,
            pairing,
            score_scale,
            query_growth,
            gates_output,
            cache,
            // Loading has turned these into the angles, biases, norms and matrices that are passed on below.
            rope: _,
            has_sinks: _,
            needs_biases: _,
            normalises_queries_and_keys: _,
            normalises_values: _,
        } = *spec;
        lending.extras.sinks = sinks.as_deref();
        if query_growth.is_some() {
            return Err("queries that grow with their position");
        }
        let (key, value, key_bias, value_bias, key_norm, value_epsilon) = match own {
            Some(KeysAndValues { key, value, key_bias, value_bias, key_norm, value_epsilon }) => (
                Some(key),
                value.as_ref(),
                key_bias.as_deref(),
                value_bias.as_deref(),
                key_norm.as_ref(),
                *value_epsilon,
            ),
            None => Default::default(),
        };
        let common = abi::Attention {
            query: lending.matrix(query),
            key: lending.optional_matrix(key),
            value: lending.optional_matrix(value),
            output: lending.matrix(output),
            query_bias: lending.floats(query_bias.as_deref()),
            key_bias: lending.floats(key_bias),
            value_bias: lending.floats(value_bias),
            query_norm: lending.norm(query_norm.as_ref()),
            key_norm: lending.norm(key_norm),
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_size: head_size as u32,
            window: match mask {
                Mask::Causal => 0,
                Mask::Window(window) => window as u32,
                Mask::TwoWay => return Err("two-way attention"),
            },
            rope: *angles as u32,
            rotated: *rotated as u32,
            pairing: match pairing {
                Pairing::Adjacent => abi::PAIR_ADJACENT,
                Pairing::Halves => abi::PAIR_HALVES,
            },
            gated: gates_output.into(),
            scale: score_scale,
        };
        let cache_of = match cache {
            Cache::Own | Cache::OwnFromKeys => sublayers::OWN_CACHE,
            Cache::SharedWith { sublayer } => sublayer as u32,
        };
        let value_epsilon = match value_epsilon {
            Some(0.0) => return Err("a norm whose epsilon is 0"),
            other => other.unwrap_or(0.0),
        };
        Ok(lending.body(sublayers::BODY_ATTENTION, sublayers::Attention { common, cache_of, value_epsilon }))
    }

    fn rewind(&self) -> Option<Rewind> {
        self.own.as_ref().map(|_| match self.spec.mask {
            Mask::Causal => Rewind::Anywhere,
            Mask::Window(_) => Rewind::ToStartOfLastPass,
            Mask::TwoWay => Rewind::Never,
        })
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        self.own.as_ref().map(|_| Box::new(self.empty_cache(blanks)) as _)
    }

    fn state_bytes(&self, tokens: usize, batch: usize, kv_type: KvType) -> u64 {
        let held = match self.spec.mask {
            _ if self.own.is_none() => 0,
            Mask::Window(window) => tokens.min(window + batch + KV_BLOCK),
            Mask::Causal | Mask::TwoWay => tokens,
        };
        held.div_ceil(KV_BLOCK) as u64 * (self.spec.kv_heads * self.layout(kv_type).bytes()) as u64
    }

    fn borrowed_state(&self) -> Option<usize> {
        if let Cache::SharedWith { sublayer } = self.spec.cache { Some(sublayer) } else { None }
    }

    fn looks_ahead(&self) -> bool {
        self.spec.mask == Mask::TwoWay
    }
}
