//! What BERT adds to a token's embedding: a row for its text, of the two that an input can have, and one for its position.

use crate::Result;
use crate::cpu::Floats;
use crate::model::loader::{Loader, Norm};

pub struct PlacesSpec {
    /// If not, attention has a rope.
    pub learns_positions: bool,
    /// The token that ends the first text.
    pub separator: Option<u32>,
}

impl PlacesSpec {
    pub fn load(self, loader: &mut Loader<'_>, positions: usize) -> Result<Places> {
        let width = loader.width;
        let texts = loader.keys.optional_tensor("token_types").map(|table| table.dims().get(1).copied().unwrap_or(1));
        Ok(Places {
            texts: texts.map(|count| loader.values("token_types", &[width, count])).transpose()?.unwrap_or_default(),
            positions: self
                .learns_positions
                .then(|| loader.values("position_embd", &[width, positions]))
                .transpose()?,
            separator: self.separator,
            norm: loader.norm("token_embd_norm", width)?,
        })
    }
}

pub struct Places {
    texts: Vec<f32>,
    positions: Option<Vec<f32>>,
    separator: Option<u32>,
    norm: Norm,
}

impl Places {
    /// Turns an embedding into the first layer's input. `before` is all the sequence's earlier tokens.
    pub fn add(&self, floats: Floats, before: &[u32], row: &mut [f32]) {
        let is_second = self.separator.is_some_and(|separator| before.contains(&separator));
        let text = self.texts.chunks_exact(row.len()).take(1 + usize::from(is_second)).next_back();
        let position = self.positions.as_ref().map(|table| &table[before.len() * row.len()..][..row.len()]);
        text.into_iter().chain(position).for_each(|addend| floats.add_scaled(row, addend, 1.0));
        self.norm.apply(floats, row);
    }
}
