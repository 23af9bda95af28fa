//! Turns rows of a file into a panel, as [`layout`](super::layout) describes.

use super::layout::{
    CACHE_LINE, IQ3_S_VALUES, IQ3_XXS_VALUES, PANEL_ROWS, is_float, panel_bytes, row_bytes, stored_type, word_bytes,
};
use super::recode::recode;
use crate::prefetch;
use widelane_quant::TensorType::{self, *};
use widelane_quant::iq3_integers;

/// Packs up to 32 whole `rows` into a `panel` that is aligned to 4 bytes. Missing rows become zeros.
pub fn pack_panel(ty: TensorType, depth: usize, rows: &[u8], panel: &mut [u8]) {
    assert_eq!(panel.len(), panel_bytes(ty, depth));
    let stride = row_bytes(ty, depth);
    if rows.len() < PANEL_ROWS * stride {
        panel.fill(0);
    }
    macro_rules! by_type {
        ($($ty:ident)*) => {
            match ty {
                $($ty => interleave($ty, stride, rows, panel),)*
                _ => unreachable!("{ty} has no matrix kernel"),
            }
        };
    }
    by_type!(F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS);
}

/// Inlined for each type, so that the copies have constant sizes and offsets.
#[inline(always)]
fn interleave(ty: TensorType, stride: usize, rows: &[u8], panel: &mut [u8]) {
    // Floats go 32 at a time, so that each row's cache line is used whole.
    let batch = if is_float(ty) { 32 } else { 1 };
    let (file_bytes, stored_bytes) = (batch * ty.block_bytes(), stored_type(ty).block_bytes());
    // The hardware does not follow 32 short streams, so the next panel's rows are asked for in file order.
    let mut ahead = rows.as_ptr().wrapping_add(rows.len());
    for (index, out) in panel.chunks_exact_mut(batch * PANEL_ROWS * stored_bytes).enumerate() {
        for (row, bytes) in (0..PANEL_ROWS).zip(rows.chunks_exact(stride)) {
            for line in 0..file_bytes.div_ceil(CACHE_LINE) {
                prefetch(ahead.wrapping_add(line * CACHE_LINE));
            }
            ahead = ahead.wrapping_add(file_bytes);
            let blocks = bytes[index * file_bytes..][..file_bytes].chunks_exact(ty.block_bytes());
            for (block, out) in blocks.zip(out.chunks_exact_mut(PANEL_ROWS * stored_bytes)) {
                match ty {
                    IQ3_S | IQ3_XXS => scatter(IQ4_XS, &widen_iq3(ty, block), row, out),
                    _ => scatter(ty, block, row, out),
                }
            }
        }
        if matches!(ty, Q5_0 | Q5_1 | Q4_K | Q5_K | Q6_K) {
            recode(ty, out);
        }
    }
}

#[inline(always)]
fn scatter(stored: TensorType, block: &[u8], row: usize, out: &mut [u8]) {
    let words = word_bytes(stored);
    let narrow = if stored == MXFP4 { 1 } else { 2 };
    for (fields, size) in [(0..words.start, narrow), (words.clone(), 4), (words.end..stored.block_bytes(), narrow)] {
        let lines = out[fields.start * PANEL_ROWS..fields.end * PANEL_ROWS].chunks_exact_mut(size * PANEL_ROWS);
        for (line, field) in lines.zip(block[fields].chunks_exact(size)) {
            line[row * size..][..size].copy_from_slice(field);
        }
    }
}

/// An IQ4_XS block whose nibbles index the IQ3 type's 16 values, with the file's own f16 factor.
fn widen_iq3(ty: TensorType, block: &[u8]) -> [u8; IQ4_XS.block_bytes()] {
    let table = if ty == IQ3_S { &IQ3_S_VALUES } else { &IQ3_XXS_VALUES };
    let nibble = |value: i8| table.iter().filter(|&&entry| entry < value).count() as u8;
    let integers = iq3_integers(ty, block);
    let mut out = [0; IQ4_XS.block_bytes()];
    out[..2].copy_from_slice(&block[..2]);
    for (index, (values, scale)) in integers.values.chunks_exact(32).zip(integers.scales).enumerate() {
        let biased = scale + 32;
        out[2 + index / 4] |= (biased >> 4) << (index % 4 * 2);
        out[4 + index / 2] |= (biased & 15) << (index % 2 * 4);
        for i in 0..16 {
            out[8 + index * 16 + i] = nibble(values[i]) | nibble(values[i + 16]) << 4;
        }
    }
    out
}
