//! A model as plain data: all that a family says of a file, with no weights.

use std::ops::Range;

use super::blocks::PlacesSpec;
use super::streams::GateSpec;
use super::sublayer::SublayerSpec;

pub struct Description {
    /// The values in a row of the residual.
    pub width: usize,
    pub trained_context: usize,
    /// The ε of every norm.
    pub epsilon: f32,
    /// Whether norms subtract the mean and add a bias. If not, they are RMS norms.
    pub has_layer_norms: bool,
    /// What BERT adds to a token's embedding.
    pub places: Option<PlacesSpec>,
    /// What a token's embedding is multiplied by.
    pub embedding_scale: Option<f32>,
    /// The length of a small second embedding that each layer has of each token.
    pub per_layer_embedding: Option<usize>,
    /// Each of the file's layers, as the sublayers that it adds to the residual in turn.
    pub layers: Vec<Vec<SublayerSpec>>,
    /// The file's blocks after the last layer, which guess later tokens and do not change the logits.
    pub draft_blocks: Range<usize>,
    /// Where there are several residual streams, what makes one row of them after the last layer.
    pub final_gate: Option<GateSpec>,
    /// The tensor of the norm after the last layer. A model with neither has no head, and gives no logits.
    pub final_norm: Option<&'static str>,
    /// What the logits are multiplied by, before any cap.
    pub logit_scale: Option<f32>,
    /// With a cap `c`, a logit `x` becomes `c * tanh(x / c)`.
    pub logit_cap: Option<f32>,
}
