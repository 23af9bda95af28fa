//! What the host sends at the start of a pass, in one copy.

use std::collections::BTreeMap;

use super::Shape;
use crate::arguments::Part;
use crate::driver::Address;
use crate::sublayer::{Body, Limits, Sublayer};

/// Where each piece starts. The residual is at 0.
#[derive(Default)]
pub struct Upload {
    /// For each rope that the pass uses, its place and the length of a row.
    pub angles: BTreeMap<usize, (usize, usize)>,
    /// Likewise for the layers' own inputs.
    pub layer_inputs: Option<(usize, usize)>,
    /// For each sublayer whose experts are not all on the device.
    pub mixtures: BTreeMap<usize, Mixture>,
    /// The picks of all those sublayers together.
    pub host_picks: usize,
    /// The rows whose logits are wanted.
    pub wanted: usize,
    /// For each class of pages, a list of the parts.
    pub parts: usize,
    /// The page tables, whose length varies.
    pub pages: usize,
}

pub struct Mixture {
    /// The place of the table of its experts' addresses.
    pub table: usize,
    /// Where its picks start among those that the host is told.
    pub first_pick: usize,
}

impl Upload {
    pub fn new<'a>(
        limits: &Limits,
        sublayers: impl Iterator<Item = &'a Sublayer>,
        classes: usize,
        shape: &Shape,
    ) -> Self {
        let (mut upload, mut end) = (Self::default(), shape.rows * limits.width * size_of::<f32>());
        let mut place = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(16);
            start
        };
        for sublayer in sublayers {
            let mut rows_of = |length: usize| (place(shape.rows * length * size_of::<f32>()), length);
            match &sublayer.body {
                Body::Attention(it) => {
                    _ = upload.angles.entry(it.rope).or_insert_with(|| rows_of(it.job.rotated as usize))
                }
                Body::LayerInput(it) => _ = upload.layer_inputs.get_or_insert_with(|| rows_of(it.row_length)),
                Body::Delta(_) | Body::Ffn(_) | Body::Experts(_) => {}
            }
            if let Some(experts) = sublayer.hosted_experts() {
                let table = place(experts.count * size_of::<Address>());
                upload.mixtures.insert(sublayer.index, Mixture { table, first_pick: upload.host_picks });
                upload.host_picks += shape.rows * experts.used;
            }
        }
        upload.wanted = place(shape.wanted * size_of::<u32>());
        upload.parts = place(classes * shape.parts * size_of::<Part>());
        upload.pages = end;
        upload
    }
}
