//! The quantisations that can be written, and the type that each gives to each tensor.
//!
//! The mix is llama.cpp's, so that a name such as Q4_K_M means the same size and quality here as on the hub.

use std::fmt;
use std::str::FromStr;

use crate::gguf::{Metadata, TensorInfo, TensorType};
use crate::{Error, Result};

/// A quantisation of a whole model. Most mix several tensor types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum FileType {
    /// Q4_K, with Q6_K for the head and half of the most sensitive matrices.
    #[default]
    Q4_K_M = 15,
    /// Q4_K, with Q6_K for the head and Q5_K for a few matrices.
    Q4_K_S = 14,
    /// Q5_K, with Q6_K for the head and half of the most sensitive matrices.
    Q5_K_M = 17,
    /// Q5_K, with Q6_K for the head.
    Q5_K_S = 16,
    /// Q6_K for every matrix.
    Q6_K = 18,
    /// Q8_0 for every matrix.
    Q8_0 = 7,
    /// Q4_0, with Q6_K for the head.
    Q4_0 = 2,
    /// F16 for every matrix.
    F16 = 1,
    /// BF16 for every matrix.
    BF16 = 32,
    /// F32 for every tensor.
    F32 = 0,
}

impl FileType {
    /// Every quantisation that can be written.
    pub const ALL: &[Self] = &[
        Self::Q4_K_M,
        Self::Q4_K_S,
        Self::Q5_K_M,
        Self::Q5_K_S,
        Self::Q6_K,
        Self::Q8_0,
        Self::Q4_0,
        Self::F16,
        Self::BF16,
        Self::F32,
    ];

    /// The value of the key `general.file_type`.
    pub(super) fn id(self) -> u32 {
        self as u32
    }

    fn main_type(self) -> TensorType {
        match self {
            Self::Q4_K_M | Self::Q4_K_S => TensorType::Q4_K,
            Self::Q5_K_M | Self::Q5_K_S => TensorType::Q5_K,
            Self::Q6_K => TensorType::Q6_K,
            Self::Q8_0 => TensorType::Q8_0,
            Self::Q4_0 => TensorType::Q4_0,
            Self::F16 => TensorType::F16,
            Self::BF16 => TensorType::BF16,
            Self::F32 => TensorType::F32,
        }
    }
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for FileType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|ty| ty.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            Error::BadInput(format!("cannot quantise to {name}; choose one of {}", known.join(", ")))
        })
    }
}

/// Chooses the types of one model's tensors.
pub(super) struct Mix {
    file_type: FileType,
    layers: usize,
    /// The layers that have a value projection, in order.
    value_layers: Vec<usize>,
    has_head: bool,
    /// In Mixtral, keys and values are so small a share of the file that more bits for them cost little.
    eight_experts: bool,
    /// Likewise for the values of the 70B models, which have 80 layers and share each value head among 8 queries.
    seventy_billion: bool,
}

impl Mix {
    pub fn new(file_type: FileType, metadata: &Metadata, tensors: &[&TensorInfo]) -> Self {
        let architecture = metadata.required::<&str>("general.architecture").unwrap_or_default();
        let count = |key: &str| metadata.required::<usize>(&format!("{architecture}.{key}")).ok();
        let roles = || tensors.iter().filter_map(|tensor| layer_and_role(&tensor.name));
        let layers = roles().map(|(layer, _)| layer + 1).max().unwrap_or(0);
        let mut value_layers: Vec<_> = roles().filter(|(_, role)| holds_values(role)).map(|(layer, _)| layer).collect();
        value_layers.sort_unstable();
        let grouped = count("attention.head_count") != count("attention.head_count_kv");
        Self {
            file_type,
            layers,
            value_layers,
            has_head: tensors.iter().any(|tensor| tensor.name == "output.weight"),
            eight_experts: count("expert_count") == Some(8),
            seventy_billion: layers == 80 && (architecture == "qwen2" || architecture == "llama" && grouped),
        }
    }

    /// The type for `tensor`, and whether its row length forced that in place of the usual one.
    pub fn choose(&self, tensor: &TensorInfo) -> (TensorType, bool) {
        use TensorType::{F16, F32, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};
        if !is_weight_matrix(tensor) {
            // One tensor of Gemma is large enough to be left in 16 bits.
            let keep = self.file_type != FileType::F32 && tensor.name.starts_with("per_layer_model_proj");
            return (if keep { tensor.ty } else { F32 }, false);
        }
        let wanted = self.wanted(&tensor.name);
        let with_small_blocks = match wanted {
            Q4_K => Q5_0,
            Q5_K => Q5_1,
            Q6_K => Q8_0,
            other => other,
        };
        let fits = |ty: &TensorType| tensor.dims[0].is_multiple_of(ty.block_len());
        let ty = [wanted, with_small_blocks].into_iter().find(fits).unwrap_or(F16);
        (ty, ty != wanted)
    }

    fn wanted(&self, name: &str) -> TensorType {
        use FileType::{Q4_K_M, Q4_K_S, Q5_K_M};
        use TensorType::{Q4_K, Q5_K, Q6_K, Q8_0};
        let main = self.file_type.main_type();
        if main.block_len() == 1 || main == Q8_0 {
            return main;
        }
        if name == "output.weight" || !self.has_head && name.ends_with("token_embd.weight") {
            return Q6_K;
        }
        let Some((layer, role)) = layer_and_role(name) else { return main };
        let (values, down) = (holds_values(role), role.starts_with("ffn_down"));
        let value_rank = self.value_layers.partition_point(|&earlier| earlier < layer);
        match self.file_type {
            _ if self.eight_experts && (values || role == "attn_k.weight") => Q8_0,
            Q4_K_M | Q4_K_S if self.eight_experts && role == "attn_output.weight" => Q5_K,
            Q4_K_M | Q5_K_M if values && is_sensitive(value_rank, self.value_layers.len()) => Q6_K,
            Q4_K_M | Q5_K_M if down && is_sensitive(layer, self.layers) => Q6_K,
            Q4_K_S if values && value_rank < 4 || down && layer < self.layers / 8 => Q5_K,
            _ if values && self.seventy_billion && main == Q4_K => Q5_K,
            _ => main,
        }
    }
}

/// Splits `blk.7.attn_v.weight` into 7 and `attn_v.weight`.
fn layer_and_role(name: &str) -> Option<(usize, &str)> {
    let (layer, role) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse::<u16>().ok()?.into(), role))
}

fn holds_values(role: &str) -> bool {
    matches!(role, "attn_v.weight" | "attn_qkv.weight" | "attn_kv_b.weight")
}

/// The first and last eighths of the layers, and every third one between.
fn is_sensitive(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
}

/// Norms, routers, classifiers, convolutions and position tables are small and sensitive, and are never quantised.
fn is_weight_matrix(tensor: &TensorInfo) -> bool {
    const EXACT: [&str; 7] =
        ["cls.", "_norm.", "ffn_gate_inp", "conv", "per_layer_model_proj", "position_embd", "token_types"];
    tensor.dims[1..].iter().any(|&dim| dim > 1)
        && tensor.name.ends_with("weight")
        && !EXACT.iter().any(|part| tensor.name.contains(part))
}
