//! The scores by which sparse attention chooses among groups of positions.

use super::ahead::{Ahead, STREAMS};
use super::float_matmul::{Product, UNROLLED};
use super::lanes::Lanes;
use crate::formats::F32;
use crate::layout::PANEL_ROWS;
use crate::{Isa, PanelRow};

/// Scores a panel of 32 keys. `products` has a row for each of the `queries`, and the scores are left in its first:
/// the sum from zero, in the order of the heads, of each product that is not negative.
#[inline(always)]
pub fn score_panel<L: Lanes>(lanes: L, panel: &[f32], queries: &[f32], products: &mut [PanelRow]) -> Isa {
    let size = panel.len() / PANEL_ROWS;
    assert!(size.is_multiple_of(UNROLLED) && queries.len() == products.len() * size);
    let product = Product {
        panel: panel.as_ptr().cast(),
        depth: size,
        inputs: queries.as_ptr(),
        input_stride: size,
        out: products.as_mut_ptr().cast(),
        out_stride: PANEL_ROWS,
        accumulate: false,
        ahead: Ahead::of_each([panel.as_ptr().cast(); STREAMS]),
    };
    // SAFETY: the assertion bounds the queries, and the panel and the output give their own sizes.
    unsafe { product.run::<L, F32>(lanes, products.len()) };
    let mut scores = [0.0; PANEL_ROWS];
    for head in &*products {
        for (score, &product) in scores.iter_mut().zip(head) {
            *score += if product < 0.0 { 0.0 } else { product };
        }
    }
    products[0] = scores;
    L::ISA
}
