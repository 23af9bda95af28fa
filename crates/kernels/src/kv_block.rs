//! Writing into a head's block of the KV cache: a key and a value, rounded, or positions of another block.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::layout::{HeadLayout, KV_BLOCK, KvType, PANEL_ROWS};

impl HeadLayout {
    /// Stores position `slot` of `block`, overwriting `key` and `value`. A latent cache does not read `value`.
    ///
    /// Stored values are always finite. Attention multiplies those that a query does not see by zero, so a NaN there
    /// would reach earlier tokens, and would outlive a truncation. Keys are masked instead, so the key carries it.
    pub fn store(self, block: &mut [u8], slot: usize, key: &mut [f32], value: &mut [f32]) {
        let (key, value) = if self.latent.is_some() { (&mut [][..], key) } else { (key, value) };
        // Half precision saturates, so it can hold an infinity; a scale cannot.
        let largest = if self.ty == KvType::F16 { f32::INFINITY } else { f32::MAX };
        if !value.iter().fold(true, |storable, value| storable & (value.abs() <= largest)) {
            value.fill(0.0);
            // The end of a latent's key is no part of its value.
            *key.first_mut().or(value.last_mut()).expect("a head is not empty") = f32::NAN;
        }
        let (elements, scales) = block.split_at_mut(self.scales_offset());
        match self.ty {
            KvType::F16 => scatter(bytemuck::cast_slice_mut(elements), slot, key, value, |values, out: &mut [f16]| {
                values
                    .iter_mut()
                    .for_each(|value| *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()));
                out.convert_from_f32_slice(values);
            }),
            KvType::Q8 => {
                let scales: &mut [f32] = bytemuck::cast_slice_mut(scales);
                (scales[slot], scales[KV_BLOCK + slot]) = match (stretch_to_codes(key), stretch_to_codes(value)) {
                    (_, both) if self.latent.is_some() => (both, if both.is_nan() { 0.0 } else { both }),
                    apart => apart,
                };
                scatter(elements, slot, key, value, |values, out: &mut [u8]| {
                    // Adding 1.5 × 2^23 leaves the nearest integer in the low bits.
                    values.iter().zip(out).for_each(|(value, out)| *out = (value + 12_582_912.0).to_bits() as u8);
                });
            }
        }
    }

    /// Copies `count` positions from a slot of one block to a slot of another. In each they must lie within one panel
    /// of keys, so this is not for a latent cache.
    #[inline]
    pub fn copy_positions(self, (source, from): (&[u8], usize), (target, to): (&mut [u8], usize), count: usize) {
        assert!(self.latent.is_none() && (from % PANEL_ROWS).max(to % PANEL_ROWS) + count <= PANEL_ROWS);
        let (bytes, line) = (self.element_bytes(), PANEL_ROWS * self.element_bytes());
        let panel = |slot: usize| slot / PANEL_ROWS * self.size * line..(slot / PANEL_ROWS + 1) * self.size * line;
        let (keys, copies) = (&source[panel(from)], &mut target[panel(to)]);
        let (within_keys, within_copies) = (from % PANEL_ROWS * bytes, to % PANEL_ROWS * bytes);
        // With the usual group of four, each copy is one load and one store.
        match (bytes, count) {
            (2, 4) => copy_columns::<{ 2 * PANEL_ROWS }>((keys, within_keys), (copies, within_copies), 8),
            (2, _) => copy_columns::<{ 2 * PANEL_ROWS }>((keys, within_keys), (copies, within_copies), 2 * count),
            (_, 4) => copy_columns::<PANEL_ROWS>((keys, within_keys), (copies, within_copies), 4),
            _ => copy_columns::<PANEL_ROWS>((keys, within_keys), (copies, within_copies), count),
        }
        let values = (self.values_offset()..self.scales_offset()).step_by(KV_BLOCK * line).map(|start| (start, line));
        let scales = (self.scales_offset()..self.bytes()).step_by(4 * KV_BLOCK).map(|start| (start, 4));
        for (start, each) in values.chain(scales) {
            target[start + to * each..][..count * each].copy_from_slice(&source[start + from * each..][..count * each]);
        }
    }
}

/// Copies `len` bytes of each line, from and to these places within it.
#[inline(always)]
fn copy_columns<const LINE: usize>((source, from): (&[u8], usize), (target, to): (&mut [u8], usize), len: usize) {
    for (source, target) in source.as_chunks::<LINE>().0.iter().zip(target.as_chunks_mut::<LINE>().0) {
        target[to..to + len].copy_from_slice(&source[from..from + len]);
    }
}

/// Scales `values` to within ±127, and returns the scale that undoes it.
fn stretch_to_codes(values: &mut [f32]) -> f32 {
    let peak = f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
    let inverse = if peak < 1e-30 { 0.0 } else { 127.0 / peak };
    values.iter_mut().for_each(|value| *value *= inverse);
    peak / 127.0
}

/// Writes a key as a row of the key panels, and a value as one step of depth in each value panel.
fn scatter<T: Copy + Default>(
    block: &mut [T],
    slot: usize,
    key: &mut [f32],
    value: &mut [f32],
    encode: impl Fn(&mut [f32], &mut [T]),
) {
    let (keys, values) = block.split_at_mut(KV_BLOCK * key.len());
    let panel = &mut keys[slot / PANEL_ROWS * PANEL_ROWS * key.len()..];
    for (part, lines) in key.chunks_mut(PANEL_ROWS).zip(panel.chunks_mut(PANEL_ROWS * PANEL_ROWS)) {
        let encoded = &mut [T::default(); PANEL_ROWS][..part.len()];
        encode(part, encoded);
        for (line, &element) in lines.as_chunks_mut::<PANEL_ROWS>().0.iter_mut().zip(&*encoded) {
            line[slot % PANEL_ROWS] = element;
        }
    }
    for (part, panel) in value.chunks_mut(PANEL_ROWS).zip(values.chunks_mut(KV_BLOCK * PANEL_ROWS)) {
        let out = &mut panel[slot * PANEL_ROWS..][..part.len()];
        encode(part, out);
    }
}
