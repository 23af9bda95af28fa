//! The tensors that most checkpoints have, what GGUF calls them, and how it rearranges them.
//!
//! Shapes here are in the checkpoint's order, with the length of a row last.

use super::config::{CONFIG, Config};
use super::weights::{View, Weights};
use super::{SourceTensor, unsupported};
use crate::cpu::Pairing;
use crate::gguf::{TensorInfo, TensorType};
use crate::{Error, Result};

/// Takes a checkpoint's tensors, checking each shape against its configuration.
pub struct Layout<'a> {
    pub config: &'a Config,
    /// What turns a norm's stored values into its gains, where they differ.
    pub adjust_gain: Option<fn(f32) -> f32>,
    pub(super) hidden: usize,
    weights: Weights,
    tensors: Vec<SourceTensor>,
    /// While this is set, names are within that layer.
    layer: Option<usize>,
}

const ROPE_DIVISORS: &str = "rope_freqs.weight";

impl<'a> Layout<'a> {
    pub(super) fn new(config: &'a Config, weights: Weights) -> Self {
        Self { config, adjust_gain: None, hidden: config.hidden_size.get(), weights, tensors: Vec::new(), layer: None }
    }

    /// Fails if the model would compute something else for want of what was not taken.
    pub(super) fn finish(self) -> Result<Vec<SourceTensor>> {
        let divided = self.tensors.iter().any(|tensor| tensor.info.name == ROPE_DIVISORS);
        if !divided && self.config.rope.frequency_divisors(self.config.head_dim()).is_some() {
            return Err(unsupported("Llama 3's rope scaling on another architecture"));
        }
        self.weights.finish()?;
        Ok(self.tensors)
    }

    /// The embeddings; each layer's first norm, and what `layer` takes of it; and the last norm and the head.
    pub fn stack(&mut self, layer: impl Fn(&mut Self, usize) -> Result<()>) -> Result<()> {
        let table = [self.config.vocab_size.get(), self.hidden];
        self.copy("embed_tokens.weight", "token_embd.weight", &table)?;
        for index in 0..self.config.num_hidden_layers.get() {
            self.layer = Some(index);
            self.norm("input_layernorm", "attn_norm", self.hidden)?;
            layer(self, index)?;
        }
        self.layer = None;
        self.norm("norm", "output_norm", self.hidden)?;
        if self.has("lm_head.weight") || self.config.tie_word_embeddings == Some(false) {
            self.copy("lm_head.weight", "output.weight", &table)?;
        }
        Ok(())
    }

    /// A checkpoint's rope pairs the halves of a head, so for GGUF's other `pairing` the rows of Q and K are reordered.
    pub fn attention(&mut self, pairing: Pairing) -> Result<()> {
        self.attention_with(pairing, 1)
    }

    /// Attention in which each query head is followed by its gate.
    pub fn gated_attention(&mut self) -> Result<()> {
        self.attention_with(Pairing::Halves, 2)
    }

    fn attention_with(&mut self, pairing: Pairing, rows_for_each_query: usize) -> Result<()> {
        let head = self.config.head_dim();
        let (queries, keys) = (self.config.num_attention_heads.get() * head, self.config.kv_heads() * head);
        let pair = |view: View, row_len| match pairing {
            Pairing::Adjacent => {
                view.gather(row_len, move |row| row / head * head + row % 2 * (head / 2) + row % head / 2)
            }
            Pairing::Halves => view,
        };
        self.linear("self_attn.q_proj", "attn_q", [rows_for_each_query * queries, self.hidden], pair)?;
        self.linear("self_attn.k_proj", "attn_k", [keys, self.hidden], pair)?;
        self.linear("self_attn.v_proj", "attn_v", [keys, self.hidden], unchanged)?;
        self.linear("self_attn.o_proj", "attn_output", [self.hidden, queries], unchanged)
    }

    /// The norms of each query head and key head.
    pub fn head_norms(&mut self) -> Result<()> {
        self.norm("self_attn.q_norm", "attn_q_norm", self.config.head_dim())?;
        self.norm("self_attn.k_norm", "attn_k_norm", self.config.head_dim())
    }

    /// The norm before the FFN, which this architecture calls `name`.
    pub fn feed_forward_norm(&mut self, name: &str) -> Result<()> {
        self.norm("post_attention_layernorm", name, self.hidden)
    }

    pub fn dense_ffn(&mut self) -> Result<()> {
        let lacking = || Error::BadModel(format!("{CONFIG} lacks intermediate_size"));
        self.ffn("mlp", "", self.config.intermediate_size.ok_or_else(lacking)?.get())
    }

    pub(super) fn ffn(&mut self, from: &str, suffix: &str, width: usize) -> Result<()> {
        for (role, shape) in projections(width, self.hidden) {
            self.linear(&format!("{from}.{role}_proj"), &format!("ffn_{role}{suffix}"), shape, unchanged)?;
        }
        Ok(())
    }

    /// Adds the tensor that stands for Llama 3's rope scaling, if the model has that.
    pub fn rope_divisors(&mut self) {
        let Some(divisors) = self.config.rope.frequency_divisors(self.config.head_dim()) else { return };
        let info = TensorInfo::new(ROPE_DIVISORS, &[divisors.len()], TensorType::F32);
        let read_at = Box::new(move |offset: usize, out: &mut [u8]| {
            out.copy_from_slice(&bytemuck::cast_slice(&divisors)[offset..][..out.len()]);
            Ok(())
        });
        self.tensors.push(SourceTensor { info, read_at, adjust: None });
    }

    /// A matrix, and its bias if there is one. `order_rows` is given each of them and the length of its rows.
    pub(super) fn linear(
        &mut self,
        from: &str,
        to: &str,
        shape: [usize; 2],
        order_rows: impl Fn(View, usize) -> View,
    ) -> Result<()> {
        let matrix = self.take(&format!("{from}.weight"), &shape)?;
        self.push(&format!("{to}.weight"), order_rows(matrix, shape[1]), None);
        if self.has(&format!("{from}.bias")) {
            let bias = self.take(&format!("{from}.bias"), &shape[..1])?;
            self.push(&format!("{to}.bias"), order_rows(bias, 1), None);
        }
        Ok(())
    }

    fn norm(&mut self, from: &str, to: &str, len: usize) -> Result<()> {
        let view = self.take(&format!("{from}.weight"), &[len])?;
        self.push(&format!("{to}.weight"), view, self.adjust_gain);
        Ok(())
    }

    pub fn copy(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<()> {
        let view = self.take(from, shape)?;
        self.push(to, view, None);
        Ok(())
    }

    fn source_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("layers.{layer}.{name}"))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.weights.has(&self.source_name(name))
    }

    pub(super) fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        self.weights.take(&self.source_name(name), shape)
    }

    /// Takes the tensors `names`, each of `shape`, as one with a new outermost dimension.
    pub(super) fn take_stacked(&mut self, names: impl Iterator<Item = String>, shape: &[usize]) -> Result<View> {
        let prefix = self.source_name("");
        self.weights.stack(names.map(|name| format!("{prefix}{name}")), shape)
    }

    pub(super) fn push(&mut self, name: &str, view: View, adjust: Option<fn(f32) -> f32>) {
        let name = self.layer.map_or_else(|| name.to_owned(), |layer| format!("blk.{layer}.{name}"));
        self.tensors.push(view.into_tensor(name, adjust));
    }
}

pub(super) fn projections(width: usize, hidden: usize) -> [(&'static str, [usize; 2]); 3] {
    [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])]
}

fn unchanged(view: View, _row_len: usize) -> View {
    view
}
