//! A checkpoint's experts, which lie in a tensor each or are fused into a few.

use serde::Deserialize;

use super::{Layout, ModelKeys, Size};
use crate::Result;

pub(super) const FUSED: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];

#[derive(Deserialize)]
pub struct ExpertSizes {
    #[serde(alias = "num_local_experts", alias = "n_routed_experts")]
    num_experts: Size,
    num_experts_per_tok: Size,
    pub moe_intermediate_size: Size,
    shared_expert_intermediate_size: Option<Size>,
    moe_latent_size: Option<Size>,
}

/// The settings of a router that is not the usual one.
#[derive(Deserialize)]
pub struct RoutingRule {
    scoring_func: Scoring,
    norm_topk_prob: bool,
    routed_scaling_factor: Option<f32>,
    n_group: Option<Size>,
    topk_group: Option<Size>,
}

/// The numbers are GGUF's.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scoring {
    Softmax = 1,
    Sigmoid = 2,
}

impl RoutingRule {
    pub fn add_to(&self, keys: &mut ModelKeys) {
        keys.set("expert_gating_func", self.scoring_func as u32);
        keys.set("expert_weights_norm", self.norm_topk_prob);
        keys.set("expert_weights_scale", self.routed_scaling_factor.unwrap_or(1.0));
        keys.set_size("expert_group_count", self.n_group.map_or(1, Size::get));
        keys.set_size("expert_group_used_count", self.topk_group.map_or(1, Size::get));
    }
}

impl ExpertSizes {
    pub fn add_to(&self, keys: &mut ModelKeys) {
        keys.set_size("expert_count", self.num_experts.get());
        keys.set_size("expert_used_count", self.num_experts_per_tok.get());
        keys.set_size("expert_feed_forward_length", self.moe_intermediate_size.get());
        if let Some(size) = self.shared_expert_intermediate_size {
            keys.set_size("expert_shared_feed_forward_length", size.get());
        }
        if let Some(size) = self.moe_latent_size {
            keys.set_size("moe_latent_size", size.get());
        }
    }
}

impl Layout<'_> {
    /// The router and the routed experts, under transformers' usual names.
    pub fn experts(&mut self, sizes: &ExpertSizes) -> Result<()> {
        let (count, width) = (sizes.num_experts.get(), sizes.moe_intermediate_size.get());
        self.copy("mlp.gate.weight", "ffn_gate_inp.weight", &[count, self.hidden])?;
        self.copy_if_present("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", &[count])?;
        let hidden = sizes.moe_latent_size.map_or(self.hidden, Size::get);
        if sizes.moe_latent_size.is_some() {
            self.matrix("mlp.fc1_latent_proj", "ffn_latent_down", [hidden, self.hidden])?;
            self.matrix("mlp.fc2_latent_proj", "ffn_latent_up", [self.hidden, hidden])?;
        }
        // Qwen3-VL's fused tensors have their inputs as rows.
        if width != hidden && self.weights.shape(&self.source_name(FUSED[1])) == Some(&[count, width, hidden]) {
            return self.transposed_experts([count, width], move |half, row| half * width + row);
        }
        if self.has(FUSED[0]) {
            return self.fused_ffn(FUSED, "_exps", &[count], width);
        }
        for (role, shape) in self.projections(width, hidden) {
            let view =
                self.take_stacked((0..count).map(|expert| format!("mlp.experts.{expert}.{role}_proj.weight")), &shape)?;
            self.push(&format!("ffn_{role}_exps.weight"), view, None);
        }
        Ok(())
    }

    /// Fused experts that have a row for each input. `column` says where a row of the gate (half 0) or of the up matrix
    /// (half 1) is among the columns of the two.
    pub fn transposed_experts(
        &mut self,
        [count, width]: [usize; 2],
        column: impl Fn(usize, usize) -> usize + Copy + Send + Sync + 'static,
    ) -> Result<()> {
        let hidden = self.hidden;
        let both = self.take(FUSED[0], &[count, hidden, 2 * width])?;
        for (half, role) in ["gate", "up"].into_iter().enumerate() {
            let source = move |expert, row, input| (expert * hidden + input) * 2 * width + column(half, row);
            self.push(&format!("ffn_{role}_exps.weight"), both.clone().scatter([count, width, hidden], source)?, None);
        }
        let down = self.take(FUSED[1], &[count, width, hidden])?;
        let source = move |expert, row, input| (expert * width + input) * hidden + row;
        self.push("ffn_down_exps.weight", down.scatter([count, hidden, width], source)?, None);
        Ok(())
    }

    /// The shared expert and its gate, if `sizes` has one.
    pub fn gated_shared_expert(&mut self, sizes: &ExpertSizes) -> Result<()> {
        let Some(width) = sizes.shared_expert_intermediate_size else { return Ok(()) };
        self.ffn("mlp.shared_expert", "_shexp", width.get())?;
        let gate = self.take("mlp.shared_expert_gate.weight", &[1, self.hidden])?;
        self.push("ffn_gate_inp_shexp.weight", gate.reshape(&[self.hidden]), None);
        Ok(())
    }

    /// An FFN whose first tensor holds the gate matrix and then the up matrix. `stack` is the count of experts, each of
    /// which has both in turn, or is empty.
    pub fn fused_ffn(&mut self, [gate_up, down]: [&str; 2], suffix: &str, stack: &[usize], width: usize) -> Result<()> {
        let hidden = self.hidden;
        let shape = |matrix: [usize; 2]| [stack, &matrix].concat();
        let both = self.take(gate_up, &shape([2 * width, hidden]))?;
        for (half, role) in ["gate", "up"].into_iter().enumerate() {
            let view = both.clone().gather(width * hidden, move |expert| 2 * expert + half);
            self.push(&format!("ffn_{role}{suffix}.weight"), view.reshape(&shape([width, hidden])), None);
        }
        self.copy(down, &format!("ffn_down{suffix}.weight"), &shape([hidden, width]))
    }
}
