//! A group of weights as signed bytes, in the form that the matrix unit loads.
//!
//! A product spans 64 values, but only one *part* of them may count: a block, or half of one where halves have their own
//! scales. So parts lie among lines of zeros, and a product loads the 16 lines that hold its part, at its own depth, and
//! no other. With a letter for each part of the 64 values and a dot for as many zeros, they lie as `a.b` or `a...d.b..c.`.

use super::{MatrixUnit, ROW_BYTES, SIDE, SUM_REGISTERS};
use crate::formats::{Format, Rows};
use crate::layout::{BLOCK, GROUP, PANEL_ROWS};
use crate::loops::ahead::Lookahead;
use crate::loops::dot::BIAS;
use crate::loops::lanes::{Lanes, forget_memory};
use crate::loops::staged_tile::{Staging, stage_factors};

/// The lines that the larger layout takes.
pub const STAGED_LINES: usize = GROUP / ROW_BYTES * Layout::of(true).span * Layout::of(true).part_lines;

/// How the parts of 64 values lie. Places and the span count parts.
#[derive(Clone, Copy)]
pub struct Layout {
    places: &'static [usize],
    span: usize,
    part_lines: usize,
}

impl Layout {
    pub const fn of(halves: bool) -> Self {
        let (places, span): (&[usize], _) = if halves { (&[0, 6, 9, 4], 11) } else { (&[0, 2], 3) };
        Self { places, span, part_lines: SIDE / places.len() }
    }

    /// Which 64 values of the group hold its part number `part`.
    #[inline(always)]
    pub const fn stretch(self, part: usize) -> usize {
        part / self.places.len()
    }

    #[inline(always)]
    const fn first_line_of_part(self, part: usize) -> usize {
        (self.stretch(part) * self.span + self.places[part % self.places.len()]) * self.part_lines
    }

    /// The first of the lines that the product of `part` loads.
    #[inline(always)]
    pub const fn first_line_of_product(self, part: usize) -> usize {
        self.first_line_of_part(part) - part % self.places.len() * self.part_lines
    }
}

/// Writes the lines of zeros, which [`stage`] leaves alone.
#[inline(always)]
pub fn write_padding(halves: bool, staging: &mut Staging) {
    let Layout { places, span, part_lines } = Layout::of(halves);
    for (place, lines) in staging.lines.chunks_exact_mut(part_lines).take(GROUP / ROW_BYTES * span).enumerate() {
        if !places.contains(&(place % span)) {
            lines.fill([0.0; PANEL_ROWS]);
        }
    }
}

/// Unpacks `blocks` of `group` into `staging`.
///
/// # Safety
/// `group` must point at a packed group of `F` that has that many blocks. The thread must be fit for `U`.
#[inline(always)]
pub unsafe fn stage<F: Format, L: Lanes, U: MatrixUnit>(
    lanes: L,
    group: *const u8,
    blocks: usize,
    staging: &mut Staging,
    ahead: &mut Lookahead,
) {
    let layout = const { Layout::of(F::HALVES) };
    const { assert!(Layout::of(F::HALVES).part_lines * F::SCALES_IN_BLOCK == BLOCK / 4) };
    each_block!(F, block < blocks {
        ahead.step();
        // A unit that has had no instruction for a while is slow to start again.
        U::clear(SUM_REGISTERS.start);
        for row in (0..PANEL_ROWS).step_by(L::COUNT) {
            let rows = Rows { lanes, group, row };
            let out = staging.lines.as_mut_ptr().cast::<f32>().add(row);
            unroll!(quad in [0 1 2 3 4 5 6 7] {
                let part = block * F::SCALES_IN_BLOCK + quad / layout.part_lines;
                let line = layout.first_line_of_part(part) + quad % layout.part_lines;
                lanes.write(out.add(line * PANEL_ROWS).cast(), signed::<F, L>(lanes, F::codes(rows, block, quad)));
            });
            unroll!(half in [0 1] below F::SCALES_IN_BLOCK, {
                let scale = F::float_scale(rows, block, half);
                lanes.write_f32(staging.scales[block][half].as_mut_ptr().add(row), scale);
                if const { half == 0 && F::SHORT_SCALES } {
                    let scaled_bias = lanes.mul(scale, lanes.float(-BIAS));
                    lanes.write_f32(staging.scaled_biases[block].as_mut_ptr().add(row), scaled_bias);
                }
                if F::HAS_MINS {
                    lanes.write_f32(staging.mins[block][half].as_mut_ptr().add(row), F::min(rows, block, half));
                }
            });
            forget_memory();
        }
    });
    stage_factors::<F, L>(lanes, group, staging);
}

/// Takes the type's offset from each byte. With an offset of 128 instead, no byte carries into the next, and flipping
/// its top bit then makes it signed.
#[inline(always)]
fn signed<F: Format, L: Lanes>(lanes: L, codes: L::Int) -> L::Int {
    let each_byte = |byte: i32| i32::from_ne_bytes([byte as u8; 4]);
    match F::OFFSET {
        0 => codes,
        own => lanes.xor(lanes.add_int(codes, lanes.int(each_byte(128 - own))), lanes.int(each_byte(128))),
    }
}
