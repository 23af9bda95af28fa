//! The tensors that most checkpoints have, what GGUF calls them, and how it rearranges them.
//!
//! Shapes here are in the checkpoint's order, with the length of a row last.

use super::config::Config;
use super::weights::{View, Weights};
use super::{SourceTensor, unsupported};
use crate::Result;
use crate::cpu::Pairing;
use crate::gguf::{TensorInfo, TensorType};

/// Takes a checkpoint's tensors, checking each shape against its configuration.
pub struct Layout<'a> {
    pub config: &'a Config,
    /// What turns a norm's stored values into its gains, where they differ.
    pub adjust_gain: Option<fn(f32) -> f32>,
    /// What GGUF calls the last norm.
    pub final_norm: &'static str,
    /// Whether FFNs and experts have a gate.
    pub gated: bool,
    pub hidden: usize,
    /// An embedder is saved without its head.
    pub(super) writes_text: bool,
    pub(super) weights: Weights,
    tensors: Vec<SourceTensor>,
    /// While this is set, names are within that layer.
    layer: Option<usize>,
}

const ROPE_DIVISORS: &str = "rope_freqs.weight";

impl<'a> Layout<'a> {
    pub(super) fn new(config: &'a Config, weights: Weights) -> Self {
        let hidden = config.hidden_size.get();
        Self {
            config,
            adjust_gain: None,
            final_norm: "output_norm",
            gated: true,
            hidden,
            writes_text: true,
            weights,
            tensors: Vec::new(),
            layer: None,
        }
    }

    /// Gives a family's tensors the usual names. Each pair is a part of a name, and what replaces it.
    pub fn rename(&mut self, pairs: &[(&str, &str)]) {
        self.weights.rename(|name| Some(pairs.iter().fold(name, |name, (own, usual)| name.replace(own, usual))));
    }

    /// Leaves out the tensors whose names begin in one of these ways.
    pub fn leave_out(&mut self, starts: &[&str]) {
        self.weights.rename(|name| (!starts.iter().any(|start| name.starts_with(start))).then_some(name));
    }

    /// Leaves out the layers after the last, which are draft blocks.
    pub fn drop_draft_layers(&mut self) {
        let layers = self.config.num_hidden_layers.get();
        let layer_of = |name: &str| name.strip_prefix("layers.")?.split('.').next()?.parse::<usize>().ok();
        self.weights.rename(|name| layer_of(&name).is_none_or(|layer| layer < layers).then_some(name));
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
        self.stack_with_first_norm("input_layernorm", layer)
    }

    pub fn stack_with_first_norm(&mut self, norm: &str, layer: impl Fn(&mut Self, usize) -> Result<()>) -> Result<()> {
        let table = [self.config.vocab_size.get(), self.hidden];
        self.copy("embed_tokens.weight", "token_embd.weight", &table)?;
        self.each_layer(|layout, index| {
            layout.norm(norm, "attn_norm", layout.hidden)?;
            layer(layout, index)
        })?;
        self.norm("norm", self.final_norm, self.hidden)?;
        if self.has("lm_head.weight") || self.writes_text && self.config.tie_word_embeddings == Some(false) {
            self.copy("lm_head.weight", "output.weight", &table)?;
        }
        Ok(())
    }

    /// Calls `layer` for each, with names taken to be within it.
    pub fn each_layer(&mut self, layer: impl Fn(&mut Self, usize) -> Result<()>) -> Result<()> {
        for index in 0..self.config.num_hidden_layers.get() {
            self.layer = Some(index);
            layer(self, index)?;
        }
        self.layer = None;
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
        self.ffn("mlp", "", self.config.feed_forward_width()?)
    }

    /// An FFN, with a gate if the model's FFNs have one.
    pub fn ffn(&mut self, from: &str, suffix: &str, width: usize) -> Result<()> {
        for (role, shape) in self.projections(width, self.hidden) {
            self.matrix(&format!("{from}.{role}_proj"), &format!("ffn_{role}{suffix}"), shape)?;
        }
        Ok(())
    }

    /// Adds the tensor that stands for Llama 3's rope scaling, if the model has that.
    pub fn rope_divisors(&mut self) {
        if let Some(divisors) = self.config.rope.frequency_divisors(self.config.head_dim()) {
            self.constants(ROPE_DIVISORS, divisors);
        }
    }

    /// Adds a tensor whose values come from the configuration.
    pub fn constants(&mut self, name: &str, values: Vec<f32>) {
        let info = TensorInfo::new(name, &[values.len()], TensorType::F32);
        let read_at = Box::new(move |offset: usize, out: &mut [u8]| {
            out.copy_from_slice(&bytemuck::cast_slice(&values)[offset..][..out.len()]);
            Ok(())
        });
        self.tensors.push(SourceTensor { info, read_at, adjust: None, keeps_type: false });
    }

    /// A matrix, and its bias if there is one.
    pub fn matrix(&mut self, from: &str, to: &str, shape: [usize; 2]) -> Result<()> {
        self.linear(from, to, shape, unchanged)
    }

    /// A convolution of each channel, and its bias if there is one.
    pub fn convolution(&mut self, from: &str, to: &str, channels: usize, taps: usize) -> Result<()> {
        let weights = self.take(&format!("{from}.weight"), &[channels, 1, taps])?;
        self.push(&format!("{to}.weight"), weights.reshape(&[channels, taps]), None);
        self.copy_if_present(&format!("{from}.bias"), &format!("{to}.bias"), &[channels])
    }

    pub fn copy_if_present(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<()> {
        if self.has(from) { self.copy(from, to, shape) } else { Ok(()) }
    }

    /// The roles and shapes of an FFN's matrices.
    pub(super) fn projections(
        &self,
        width: usize,
        hidden: usize,
    ) -> impl Iterator<Item = (&'static str, [usize; 2])> + use<> {
        let all = [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])];
        all.into_iter().skip(usize::from(!self.gated))
    }

    /// As [`matrix`](Self::matrix). `order_rows` is given each of them and the length of its rows.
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

    pub fn norm(&mut self, from: &str, to: &str, len: usize) -> Result<()> {
        let view = self.take(&format!("{from}.weight"), &[len])?;
        self.push(&format!("{to}.weight"), view, self.adjust_gain);
        Ok(())
    }

    pub fn layer_norm(&mut self, from: &str, to: &str) -> Result<()> {
        self.norm(from, to, self.hidden)?;
        self.copy(&format!("{from}.bias"), &format!("{to}.bias"), &[self.hidden])
    }

    pub fn copy(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<()> {
        let view = self.take(from, shape)?;
        self.push(to, view, None);
        Ok(())
    }

    pub(super) fn source_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("layers.{layer}.{name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.has(&self.source_name(name))
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        self.weights.take(&self.source_name(name), shape)
    }

    /// Takes the tensors `names`, each of `shape`, as one with a new outermost dimension.
    pub(super) fn take_stacked(&mut self, names: impl Iterator<Item = String>, shape: &[usize]) -> Result<View> {
        let prefix = self.source_name("");
        self.weights.stack(names.map(|name| format!("{prefix}{name}")), shape)
    }

    pub fn push(&mut self, name: &str, view: View, adjust: Option<fn(f32) -> f32>) {
        self.push_tensor(view.into_tensor(name.to_owned(), adjust));
    }

    /// The tensor is named as within its layer.
    pub(super) fn push_tensor(&mut self, mut tensor: SourceTensor) {
        if let Some(layer) = self.layer {
            tensor.info.name = format!("blk.{layer}.{}", tensor.info.name);
        }
        self.tensors.push(tensor);
    }
}

fn unchanged(view: View, _row_len: usize) -> View {
    view
}
