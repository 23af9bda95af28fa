//! The Mamba-2 layers of a hybrid checkpoint.

use serde::Deserialize;

use super::config::contradiction;
use super::{Config, Layout, ModelKeys, Size, unsupported};
use crate::Result;

/// The fields have Granite's names.
#[derive(Deserialize)]
pub struct MambaSizes {
    mamba_n_heads: Size,
    mamba_d_head: Size,
    mamba_n_groups: Size,
    mamba_d_state: Size,
    mamba_d_conv: Size,
}

impl MambaSizes {
    pub fn read(config: &Config) -> Result<Self> {
        let sizes: Self = config.part()?;
        if !sizes.mamba_n_heads.get().is_multiple_of(sizes.mamba_n_groups.get()) {
            return Err(contradiction("the heads of a Mamba layer must be a multiple of its groups"));
        }
        // An upper limit of infinity is no JSON number.
        let limits = config.field("time_step_limit");
        if limits[0].as_f64().is_some_and(|least| least > 0.0) || limits[1].is_number() {
            return Err(unsupported("a model with a time_step_limit"));
        }
        Ok(sizes)
    }

    fn inner(&self) -> usize {
        self.mamba_n_heads.get() * self.mamba_d_head.get()
    }

    pub fn add_to(&self, keys: &mut ModelKeys) {
        keys.set_size("ssm.conv_kernel", self.mamba_d_conv.get());
        keys.set_size("ssm.state_size", self.mamba_d_state.get());
        keys.set_size("ssm.group_count", self.mamba_n_groups.get());
        keys.set_size("ssm.time_step_rank", self.mamba_n_heads.get());
        keys.set_size("ssm.inner_size", self.inner());
    }
}

impl Layout<'_> {
    pub fn mamba(&mut self, sizes: &MambaSizes) -> Result<()> {
        let (heads, groups, inner) = (sizes.mamba_n_heads.get(), sizes.mamba_n_groups.get(), sizes.inner());
        let channels = inner + 2 * groups * sizes.mamba_d_state.get();
        self.matrix("mamba.in_proj", "ssm_in", [inner + channels + heads, self.hidden])?;
        self.convolution("mamba.conv1d", "ssm_conv1d", channels, sizes.mamba_d_conv.get())?;
        self.copy("mamba.dt_bias", "ssm_dt.bias", &[heads])?;
        let log_decay = self.take("mamba.A_log", &[heads])?;
        self.push("ssm_a", log_decay.reshape(&[heads, 1]), Some(|log| -libm::expf(log)));
        let skips = self.take("mamba.D", &[heads])?;
        self.push("ssm_d", skips.reshape(&[heads, 1]), None);
        let norm = self.take("mamba.norm.weight", &[inner])?;
        self.push("ssm_norm.weight", norm.reshape(&[groups, inner / groups]), None);
        self.matrix("mamba.out_proj", "ssm_out", [self.hidden, inner])
    }
}
