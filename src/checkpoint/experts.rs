//! A checkpoint's experts, which lie in a tensor each or are fused into a few.

use serde::Deserialize;

use super::layout::projections;
use super::{Layout, ModelKeys, Size};
use crate::Result;

#[derive(Deserialize)]
pub struct ExpertSizes {
    #[serde(alias = "num_local_experts")]
    num_experts: Size,
    num_experts_per_tok: Size,
    moe_intermediate_size: Size,
    shared_expert_intermediate_size: Option<Size>,
}

impl ExpertSizes {
    pub fn add_to(&self, keys: &mut ModelKeys) {
        keys.set_size("expert_count", self.num_experts.get());
        keys.set_size("expert_used_count", self.num_experts_per_tok.get());
        keys.set_size("expert_feed_forward_length", self.moe_intermediate_size.get());
        if let Some(size) = self.shared_expert_intermediate_size {
            keys.set_size("expert_shared_feed_forward_length", size.get());
        }
    }
}

impl Layout<'_> {
    /// The router and the routed experts, under transformers' usual names.
    pub fn experts(&mut self, sizes: &ExpertSizes) -> Result<()> {
        const FUSED: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
        let (count, width) = (sizes.num_experts.get(), sizes.moe_intermediate_size.get());
        self.copy("mlp.gate.weight", "ffn_gate_inp.weight", &[count, self.hidden])?;
        if self.has(FUSED[0]) {
            return self.fused_ffn(FUSED, "_exps", &[count], width);
        }
        for (role, shape) in projections(width, self.hidden) {
            let view =
                self.take_stacked((0..count).map(|expert| format!("mlp.experts.{expert}.{role}_proj.weight")), &shape)?;
            self.push(&format!("ffn_{role}_exps.weight"), view, None);
        }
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
