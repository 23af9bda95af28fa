//! The Gated DeltaNet layers of a hybrid checkpoint.

use serde::Deserialize;

use super::config::contradiction;
use super::weights::View;
use super::{Config, Layout, ModelKeys, Size};
use crate::Result;

const FUSED_INPUT: &str = "linear_attn.in_proj_qkvz.weight";

#[derive(Deserialize)]
pub struct DeltaSizes {
    linear_conv_kernel_dim: Size,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<Size>,
}

impl DeltaSizes {
    pub fn read(config: &Config) -> Result<Self> {
        let sizes: Self = config.part()?;
        if sizes.layer_types.as_ref().is_some_and(|types| types.len() != config.num_hidden_layers.get()) {
            return Err(contradiction("layer_types must have num_hidden_layers items"));
        }
        if !sizes.linear_num_value_heads.get().is_multiple_of(sizes.linear_num_key_heads.get()) {
            return Err(contradiction("linear_num_value_heads must be a multiple of linear_num_key_heads"));
        }
        Ok(sizes)
    }

    fn interval(&self) -> usize {
        self.full_attention_interval.map_or(4, Size::get)
    }

    pub fn is_recurrent(&self, layer: usize) -> bool {
        match &self.layer_types {
            Some(types) => types[layer] == "linear_attention",
            None => !(layer + 1).is_multiple_of(self.interval()),
        }
    }

    pub fn add_to(&self, keys: &mut ModelKeys) {
        keys.set_size("ssm.conv_kernel", self.linear_conv_kernel_dim.get());
        keys.set_size("ssm.state_size", self.linear_key_head_dim.get());
        keys.set_size("ssm.group_count", self.linear_num_key_heads.get());
        keys.set_size("ssm.time_step_rank", self.linear_num_value_heads.get());
        keys.set_size("ssm.inner_size", self.linear_num_value_heads.get() * self.linear_value_head_dim.get());
        keys.set_size("full_attention_interval", self.interval());
        if let Some(types) = &self.layer_types {
            keys.set(
                "attention.recurrent_layers",
                Vec::from_iter((0..types.len()).map(|layer| self.is_recurrent(layer))),
            );
        }
    }
}

impl Layout<'_> {
    pub fn delta_net(&mut self, delta: &DeltaSizes) -> Result<()> {
        let hidden = self.hidden;
        let (key_heads, heads) = (delta.linear_num_key_heads.get(), delta.linear_num_value_heads.get());
        let (head_len, taps) = (delta.linear_value_head_dim.get(), delta.linear_conv_kernel_dim.get());
        let (queries_and_keys, values) = (2 * key_heads * delta.linear_key_head_dim.get(), heads * head_len);
        let channels = queries_and_keys + values;

        // The checkpoint keeps together the value heads that share a key head. So does Qwen3-Next's GGUF, whose
        // projections are fused; in the others, head h uses key head h mod `key_heads`.
        let fused = self.has(FUSED_INPUT);
        let source_head =
            move |head: usize| if fused { head } else { head % key_heads * (heads / key_heads) + head / key_heads };
        let source_channel = move |channel: usize| match channel.checked_sub(queries_and_keys) {
            Some(value) => queries_and_keys + source_head(value / head_len) * head_len + value % head_len,
            None => channel,
        };
        let by_head = |view: View, row_len| view.gather(row_len, source_head);

        let by_channel = |view: View, row_len| view.gather(row_len, source_channel);
        if fused {
            self.split_by_key_head(key_heads, queries_and_keys / 2, values)?;
            self.matrix("linear_attn.in_proj_ba", "ssm_ba", [2 * heads, hidden])?;
        } else {
            self.linear("linear_attn.in_proj_qkv", "attn_qkv", [channels, hidden], by_channel)?;
            let by_value_head = |view, len| by_head(view, len * head_len);
            self.linear("linear_attn.in_proj_z", "attn_gate", [values, hidden], by_value_head)?;
            self.linear("linear_attn.in_proj_a", "ssm_alpha", [heads, hidden], by_head)?;
            self.linear("linear_attn.in_proj_b", "ssm_beta", [heads, hidden], by_head)?;
        }
        let convolution = self.take("linear_attn.conv1d.weight", &[channels, 1, taps])?;
        self.push("ssm_conv1d.weight", by_channel(convolution, taps).reshape(&[channels, taps]), None);
        let log_decay = self.take("linear_attn.A_log", &[heads])?;
        self.push("ssm_a", by_head(log_decay, 1), Some(|log| -libm::expf(log)));
        let step_bias = self.take("linear_attn.dt_bias", &[heads])?;
        self.push("ssm_dt.bias", by_head(step_bias, 1), None);
        self.copy("linear_attn.norm.weight", "ssm_norm.weight", &[head_len])?;
        let output = self.take("linear_attn.out_proj.weight", &[hidden, values])?;
        let by_column = move |run: usize| run / heads * heads + source_head(run % heads);
        self.push("ssm_out.weight", output.gather(head_len, by_column), None);
        Ok(())
    }

    /// The fused matrix has the first key head's query, key, values and gates, and then the next one's. `keys` and
    /// `values` count the rows of all the heads.
    fn split_by_key_head(&mut self, key_heads: usize, keys: usize, values: usize) -> Result<()> {
        let (hidden, key_len, values_len) = (self.hidden, keys / key_heads, values / key_heads);
        let fused = self.take(FUSED_INPUT, &[2 * keys + 2 * values, hidden])?;
        let source =
            move |row: usize, start: usize, len: usize| row / len * 2 * (key_len + values_len) + start + row % len;
        let channel = move |row: usize| match row.checked_sub(2 * keys) {
            Some(value) => source(value, 2 * key_len, values_len),
            None => source(row % keys, row / keys * key_len, key_len),
        };
        self.push("attn_qkv.weight", fused.clone().gather(hidden, channel).reshape(&[2 * keys + values, hidden]), None);
        let gates = fused.gather(hidden, move |row| source(row, 2 * key_len + values_len, values_len));
        self.push("attn_gate.weight", gates.reshape(&[values, hidden]), None);
        Ok(())
    }
}
