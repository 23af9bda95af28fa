//! Plans attention, the delta rule, and a layer's own input.

use super::{Output, Planner, Shape};
use crate::abi;
use crate::arguments::{Attend, DELTA_CHUNK, KV_BLOCK, Part, Recur};
use crate::driver::Address;
use crate::kernel::{Kernel, Launch, attention_shared_bytes, queries_in_warp, warps_for_token};
use crate::sublayer::{Attention, Delta, LayerInput, Sublayer};

impl Planner<'_> {
    /// The pass's parts, with the pages and the recurrent state that `sublayer` has.
    fn parts_of(&self, sublayer: &Sublayer) -> Address {
        self.uploaded(self.upload.parts + sublayer.home.class * self.shape.parts * size_of::<Part>())
    }

    pub(super) fn attention(&mut self, sublayer: &Sublayer, attention: &Attention) -> Output {
        let Shape { rows, parts, longest, slots, .. } = *self.shape;
        let input = self.normalize(sublayer.norm, &attention.inputs, rows, 0);
        let (projected, stride) = self.multiply(&attention.inputs, input, None);
        let (size, bytes) = (attention.size, self.limits.kv_bytes);
        let (heads, kv_heads) = (attention.job.heads as usize, attention.job.kv_heads as usize);
        let slots = attention.window().map_or(slots, |window| slots.min(window.div_ceil(KV_BLOCK) + 1));
        let job = Attend {
            parts: self.parts_of(sublayer),
            rows: projected,
            angles: self.uploaded(self.upload.angles[&attention.rope].0),
            partials: self.scratch::<f32>(rows * heads * slots.max(1) * (size + 4)),
            page_offset: sublayer.home.offset as u64,
            out: self.input_of(&[attention.output], rows),
            slots: slots as u32,
            stride: stride as u32,
            ..attention.job
        };
        let (group, shared) = (heads / kv_heads, attention_shared_bytes(attention, bytes, slots > 0));
        if slots > 0 {
            let threads = 32 * warps_for_token(group);
            self.push(
                Launch::new(Kernel::AttendToken(size, bytes), [slots, kv_heads, parts], threads, &job).sharing(shared),
            );
        } else {
            if attention.cache_of.is_none() {
                self.push(Launch::new(
                    Kernel::StorePrompt(size, bytes),
                    [longest.div_ceil(4), kv_heads, parts],
                    128,
                    &job,
                ));
            }
            let grid = [(longest * group).div_ceil(4 * queries_in_warp(size)) * kv_heads, 1, parts];
            self.push(Launch::new(Kernel::AttendPrompt(size, bytes), grid, 128, &job).sharing(shared));
        }
        self.push(Launch::new(Kernel::MergeHeads(size), [rows, (heads * size).div_ceil(4 * 128), 1], 128, &job));
        Output::Product(attention.output, job.out)
    }

    pub(super) fn delta(&mut self, sublayer: &Sublayer, delta: &Delta) -> Output {
        let Shape { rows, parts, longest, .. } = *self.shape;
        let input = self.normalize(sublayer.norm, &delta.inputs, rows, 0);
        let (projected, stride) = self.multiply(&delta.inputs, input, None);
        let (size, taps, value_heads) = (delta.size, delta.taps, delta.job.value_heads as usize);
        let job = Recur {
            parts: self.parts_of(sublayer),
            rows: projected,
            channels: self.scratch::<f32>(rows * delta.heads() * size),
            controls: self.scratch::<[f32; 4]>(rows * value_heads),
            mixed: self.scratch::<f32>(rows * value_heads * size),
            state_offset: (sublayer.home.offset / size_of::<f32>()) as u64,
            out: self.input_of(&[delta.output], rows),
            stride: stride as u32,
            ..delta.job
        };
        self.push(Launch::new(
            Kernel::Convolve(size, taps),
            [longest.div_ceil(DELTA_CHUNK), delta.heads(), parts],
            32,
            &job,
        ));
        self.push(Launch::new(Kernel::DeltaRule(size, taps), [size / 16, value_heads, parts], 64, &job));
        self.push(Launch::new(Kernel::GateHeads(size), [rows, value_heads.div_ceil(2), 1], 128, &job));
        Output::Product(delta.output, job.out)
    }

    pub(super) fn layer_input(&mut self, sublayer: &Sublayer, own: &LayerInput) -> Output {
        let input = self.normalize(sublayer.norm, &[own.gate], self.shape.rows, 0);
        let gates = self.multiply(&[own.gate], input, None);
        let (inputs_at, _) = self.upload.layer_inputs.expect("the upload has what the pass's sublayers need");
        let values = (self.uploaded(inputs_at + own.first * size_of::<f32>()), own.row_length);
        let hidden = self.input_of(&[own.projection], self.shape.rows);
        self.activate(gates, values, abi::GELU, hidden);
        Output::Product(own.projection, hidden)
    }
}
