//! The GGUF keys that say the same as `config.json`.

use super::{Config, unsupported};
use crate::Result;
use crate::gguf::{Metadata, Value};

/// Keys without their architecture's prefix.
pub struct ModelKeys {
    /// Where the configuration calls for another architecture than the conversion's.
    pub architecture: Option<&'static str>,
    sizes: Vec<(&'static str, usize)>,
    others: Vec<(&'static str, Value)>,
    /// The sliding window, if the context has been shortened to it.
    pub(super) context_cut_to: Option<usize>,
}

impl ModelKeys {
    /// The keys that every model has. The architecture has no `window` in GGUF, but a context within the window gives
    /// the same results.
    pub fn new(config: &Config, window: Option<usize>) -> Result<Self> {
        if rotated_dims(config, 1.0) != config.head_dim() {
            return Err(unsupported("a model of this type with a partial_rotary_factor"));
        }
        config.rope.require_common()?;
        Self::with_rope(config, window, config.head_dim(), false)
    }

    /// As [`new`](Self::new) with no window, for a family that sees to the rope's unusual settings itself.
    pub fn with_own_rope(config: &Config) -> Result<Self> {
        Self::with_rope(config, None, rotated_dims(config, 1.0), false)
    }

    /// As [`new`](Self::new), for a model that rotates part of each head, in sections by which it can also place images.
    pub fn with_rope_sections(config: &Config, window: Option<usize>, usual_share: f64) -> Result<Self> {
        config.rope.require_common()?;
        Self::with_rope(config, window, rotated_dims(config, usual_share), true)
    }

    fn with_rope(config: &Config, window: Option<usize>, rotated: usize, sectioned: bool) -> Result<Self> {
        let context = config.max_position_embeddings.get();
        let context_cut_to = window.filter(|&window| window < context);
        let mut sizes = vec![
            ("block_count", config.num_hidden_layers.get()),
            ("context_length", context_cut_to.unwrap_or(context)),
            ("embedding_length", config.hidden_size.get()),
            ("vocab_size", config.vocab_size.get()),
            ("attention.head_count", config.num_attention_heads.get()),
            ("attention.head_count_kv", config.kv_heads()),
            ("attention.key_length", config.head_dim()),
            ("attention.value_length", config.head_dim()),
            ("rope.dimension_count", rotated),
        ];
        sizes.extend(config.intermediate_size.map(|size| ("feed_forward_length", size.get())));
        let mut others = config.rope.keys(context, sectioned)?;
        others.push(("attention.layer_norm_rms_epsilon", config.rms_norm_eps.into()));
        Ok(Self { architecture: None, sizes, others, context_cut_to })
    }

    pub fn set_size(&mut self, key: &'static str, size: usize) {
        self.sizes.push((key, size));
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.others.push((key, value.into()));
    }

    /// Gives `key` a value for each layer: `size` where it is `present`, and 0 elsewhere.
    pub fn set_by_layer(&mut self, key: &'static str, size: usize, present: impl IntoIterator<Item = bool>) {
        self.set(key, Vec::from_iter(present.into_iter().map(|present| if present { size as i32 } else { 0 })));
    }

    pub(super) fn into_metadata(self, architecture: &str) -> Metadata {
        let (architecture, mut metadata) = (self.architecture.unwrap_or(architecture), Metadata::default());
        metadata.insert("general.architecture", architecture);
        metadata.insert("general.type", "model");
        for (key, value) in self.sizes.into_iter().map(|(key, size)| (key, Value::U32(size as u32))).chain(self.others)
        {
            metadata.insert(format!("{architecture}.{key}"), value);
        }
        metadata
    }
}

fn rotated_dims(config: &Config, usual_share: f64) -> usize {
    (config.head_dim() as f64 * config.rope.partial_rotary_factor.unwrap_or(usual_share)) as usize
}
