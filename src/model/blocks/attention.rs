//! Grouped-query attention, with optional biases, head norms, an output gate, a window, or another layer's cache.

use super::rope::Rope;
use crate::cpu::{Activation, AttentionShape, Matrix, Pairing, Write};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::Pass;
use crate::{Error, Result};

pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub size: usize,
    pub window: Option<usize>,
    /// An index into the network's ropes.
    pub rope: usize,
    pub pairing: Pairing,
    pub gated: bool,
    /// What queries are multiplied by, after their rotation.
    pub scale: f32,
    pub query: Matrix,
    pub query_bias: Option<Vec<f32>>,
    pub query_norm: Option<Norm>,
    /// The layer whose cache is read: this one, unless it has no `keys`.
    pub cache_layer: usize,
    pub keys: Option<KeysAndValues>,
    pub output: Matrix,
}

pub struct KeysAndValues {
    pub key: Matrix,
    /// With none, a value starts as the key before its norm.
    pub value: Option<Matrix>,
    pub key_bias: Option<Vec<f32>>,
    pub value_bias: Option<Vec<f32>>,
    pub key_norm: Option<Norm>,
    /// The ε of a norm with no weights.
    pub value_norm: Option<f32>,
}

impl Attention {
    /// `earlier` is given when the layer must share the cache of one of those layers.
    pub fn load<'a>(
        loader: &mut Loader<'_>,
        index: usize,
        ropes: &mut Vec<Rope>,
        earlier: Option<impl DoubleEndedIterator<Item = &'a Self>>,
    ) -> Result<Self> {
        let (architecture, width) = (loader.architecture, loader.width);
        let sliding =
            architecture.sliding_windows && loader.for_layer("attention.sliding_window_pattern")?.unwrap_or(false);
        let window = sliding.then(|| loader.size("attention.sliding_window")).transpose()?;
        let (heads, kv_heads, size) = head_shape(loader, if sliding { "_swa" } else { "" })?;
        let gated = architecture.gated_attention;
        let (query_rows, kv_rows) = (heads * size * (1 + usize::from(gated)), kv_heads * size);

        let fused = loader.has("attn_qkv");
        let part = |loader: &mut Loader<'_>, name: &str, first: usize, rows: usize| {
            if fused {
                loader.matrix_part("attn_qkv", &[width, query_rows + 2 * kv_rows], first..first + rows)
            } else {
                loader.matrix(name, &[width, rows])
            }
        };
        let bias = |loader: &mut Loader<'_>, name: &str, len: usize| {
            (architecture.qkv_bias || loader.has(name)).then(|| loader.values(name, &[len])).transpose()
        };
        let norm =
            |loader: &mut Loader<'_>, name: &str| architecture.qk_norm.then(|| loader.norm(name, size)).transpose();
        let query = part(loader, "attn_q", 0, query_rows)?;

        let (cache_layer, keys) = match earlier {
            Some(mut earlier) => {
                ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|name| loader.skip(name));
                let owner = earlier.rfind(|other| other.window == window);
                let owner = owner.filter(|owner| (owner.kv_heads, owner.size) == (kv_heads, size));
                let no_owner =
                    || loader.bad(format_args!("layer {index} has no earlier layer whose cache it can share"));
                (owner.ok_or_else(no_owner)?.cache_layer, None)
            }
            None => {
                let has_values = fused || loader.has("attn_v") || !architecture.normalised_values;
                let keys = KeysAndValues {
                    key: part(loader, "attn_k", query_rows, kv_rows)?,
                    value: has_values.then(|| part(loader, "attn_v", query_rows + kv_rows, kv_rows)).transpose()?,
                    key_bias: bias(loader, "attn_k.bias", kv_rows)?,
                    value_bias: bias(loader, "attn_v.bias", kv_rows)?,
                    key_norm: norm(loader, "attn_k_norm")?,
                    value_norm: architecture.normalised_values.then_some(loader.epsilon),
                };
                (index, Some(keys))
            }
        };
        let rope = Rope::load(loader, size, sliding)?;
        let rope = ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
            ropes.push(rope);
            ropes.len() - 1
        });
        Ok(Self {
            heads,
            kv_heads,
            size,
            window,
            rope,
            pairing: architecture.pairing,
            gated,
            scale: if architecture.normalised_values { 1.0 } else { 1.0 / (size as f32).sqrt() },
            query,
            query_bias: bias(loader, "attn_q.bias", query_rows)?,
            query_norm: norm(loader, "attn_q_norm")?,
            cache_layer,
            keys,
            output: loader.matrix("attn_output", &[heads * size, width])?,
        })
    }

    /// The matrices that read the layer's input.
    pub fn inputs(&self) -> [Option<&Matrix>; 3] {
        let keys = self.keys.as_ref();
        [Some(&self.query), keys.map(|keys| &keys.key), keys.and_then(|keys| keys.value.as_ref())]
    }

    /// Projects `pass.input`, and appends to the caches. The queries are left in `pass.wide`.
    pub fn absorb(&self, pass: &mut Pass<'_, '_>) -> Result<()> {
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        let [query, key, value] = self.inputs();
        let [keys, values] = &mut memory.narrow;
        cpu.enter("attn_qkv");
        cpu.project(&memory.input, Write::Replace, [(query, &mut memory.wide), (key, keys), (value, values)]);
        let Some(own) = &self.keys else { return Ok(()) };

        cpu.enter("kv_store");
        let (floats, angles) = (cpu.floats(), &memory.angles[self.rope]);
        let caches = pass.batch.states_mut(self.cache_layer).map(|(run, state)| (run, state.cache_mut()));
        cpu.store_kv(caches, [keys, if value.is_some() { values } else { keys }], |row, head, key, value| {
            for (bias, values) in [(&own.key_bias, &mut *key), (&own.value_bias, &mut *value)] {
                if let Some(bias) = bias {
                    floats.add_scaled(values, &bias[head * self.size..][..self.size], 1.0);
                }
            }
            if let Some(norm) = &own.key_norm {
                norm.apply(floats, key);
            }
            if let Some(epsilon) = own.value_norm {
                floats.rms_norm(value, None, epsilon);
            }
            floats.rotate(self.pairing, key, angles.row(row));
        })
    }

    /// Attends with the queries in `pass.wide`, and leaves the output matrix's input in `pass.input`.
    pub fn emit(&self, pass: &mut Pass<'_, '_>) {
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        let (floats, angles, size) = (cpu.floats(), &memory.angles[self.rope], self.size);
        let query_stride = self.query.rows() / self.heads;
        cpu.enter("attention");
        cpu.map_rows(&mut memory.wide, self.query.rows(), |row, queries| {
            if let Some(bias) = &self.query_bias {
                floats.add_scaled(queries, bias, 1.0);
            }
            for query in queries.chunks_exact_mut(query_stride).map(|head| &mut head[..size]) {
                if let Some(norm) = &self.query_norm {
                    norm.apply(floats, query);
                }
                floats.rotate(self.pairing, query, angles.row(row));
                floats.scale(query, self.scale);
            }
        });
        let caches = pass.batch.states(self.cache_layer).map(|(run, state)| (run, state.cache()));
        let shape = AttentionShape { heads: self.heads, size, query_stride };
        cpu.attend(shape, caches, &memory.wide, &mut memory.mixed);

        let width = self.output.depth();
        cpu.enter("attn_output");
        cpu.fill(memory.input.reset(width, pass.batch.rows(), Matrix::forms([&self.output])), |row, out| {
            out.copy_from_slice(&memory.mixed[row * width..][..width]);
            if self.gated {
                let heads = memory.wide[row * self.query.rows()..].chunks_exact(query_stride);
                for (out, head) in out.chunks_exact_mut(size).zip(heads) {
                    floats.gate(Activation::Sigmoid, out, &head[size..]);
                }
            }
        });
    }
}

/// Query heads, KV heads and their size.
fn head_shape(loader: &Loader<'_>, suffix: &str) -> Result<(usize, usize, usize)> {
    let heads = loader.size("attention.head_count")?;
    let kv_heads = loader.optional_size("attention.head_count_kv")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(loader.bad_key("attention.head_count_kv", &format!("is {kv_heads}, which does not divide {heads}")));
    }
    let size = loader.optional_size(&format!("attention.key_length{suffix}"))?.unwrap_or(loader.width / heads);
    let value_size = loader.optional_size(&format!("attention.value_length{suffix}"))?.unwrap_or(size);
    if size == 0 || !size.is_multiple_of(16) || value_size != size {
        return Err(Error::Unsupported(format!(
            "attention heads have keys of {size} values and values of {value_size}; both must be one multiple of 16"
        )));
    }
    Ok((heads, kv_heads, size))
}
