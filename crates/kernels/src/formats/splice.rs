//! A form for five- and six-bit codes that takes no more bits than the file's, and fewer instructions to unpack.

use super::pack::field;

/// A quad (four codes, one in each byte) as the exclusive or of some words, each shifted right, with the bits above a
/// code's width then cleared. The first quads are the words' own low bits, and the others are made of the spare high
/// ones. Packing sets those so that whatever else the shifts bring in cancels, which saves a mask for each part.
pub type Splice = &'static [(usize, usize)];

/// A block's eight quads, in five words.
pub const FIVE_BIT_QUADS: [Splice; 8] = [
    &[(0, 0)],
    &[(1, 0)],
    &[(2, 0)],
    &[(3, 0)],
    &[(4, 0)],
    &[(0, 3), (1, 5)],
    &[(2, 3), (3, 5)],
    &[(4, 3), (1, 7), (3, 6)],
];
/// Half a block's four quads, in three words.
pub const SIX_BIT_QUADS: [Splice; 4] = [&[(0, 0)], &[(1, 0)], &[(2, 0)], &[(0, 2), (1, 4), (2, 6)]];

/// Spare bits to set: the quad, which of its parts has them, and where they land in its codes. In this order, no step
/// disturbs an earlier one.
type Step = (usize, usize, u32);
const FIVE_BIT_STEPS: [Step; 7] =
    [(5, 1, 0x03), (6, 1, 0x03), (7, 1, 0x01), (7, 2, 0x02), (5, 0, 0x1c), (6, 0, 0x1c), (7, 0, 0x1c)];
const SIX_BIT_STEPS: [Step; 3] = [(3, 0, 0x30), (3, 1, 0x0c), (3, 2, 0x03)];

/// The words from which [`FIVE_BIT_QUADS`] gives back `quads`.
#[inline(always)]
pub fn splice_five_bits(quads: [u32; 8]) -> [u32; 5] {
    splice(quads, &FIVE_BIT_QUADS, &FIVE_BIT_STEPS)
}

/// The words from which [`SIX_BIT_QUADS`] gives back `quads`.
#[inline(always)]
pub fn splice_six_bits(quads: [u32; 4]) -> [u32; 3] {
    splice(quads, &SIX_BIT_QUADS, &SIX_BIT_STEPS)
}

#[inline(always)]
fn splice<const QUADS: usize, const WORDS: usize>(
    quads: [u32; QUADS],
    layout: &[Splice; QUADS],
    steps: &[Step],
) -> [u32; WORDS] {
    let mut words: [u32; WORDS] = std::array::from_fn(|word| quads[word]);
    for &(quad, part, bits) in steps {
        let wrong = layout[quad].iter().fold(quads[quad], |wrong, &(word, shift)| wrong ^ words[word] >> shift);
        let (word, shift) = layout[quad][part];
        words[word] ^= field(wrong, 0, bits) << shift;
    }
    words
}
