//! Looking up codes in a code book.
//!
//! An **octet** is eight values, which fill a word of nibbles; each nibble is the book's number for its value. An entry is
//! an octet, or a quad.

use super::Rows;
use crate::loops::lanes::Lanes;

/// Which nibble of a word holds an octet's `value`.
pub const fn nibble_of(value: usize) -> usize {
    value % 4 * 2 + value / 4
}

/// `N` entries of `VALUES` values.
#[repr(C, align(64))]
pub struct Book<const N: usize, const VALUES: usize> {
    /// In nibbles. A quad is in the low ones, as an octet's first is.
    words: [u32; N],
    /// For permutations. An octet has its first four nibbles in the low two bits of these nibbles, and its last four in
    /// the high two. A quad has values 0, 2, 1 and 3.
    halfwords: [u16; N],
}

impl<const N: usize, const VALUES: usize> Book<N, VALUES> {
    /// From entries whose values share their 16 bits equally, the first being lowest.
    pub const fn new(entries: &[u16; N]) -> Self {
        let (mut book, mut at) = (Self { words: [0; N], halfwords: [0; N] }, 0);
        while at < N * VALUES {
            let (entry, value, bits) = (at / VALUES, at % VALUES, 16 / VALUES);
            let (number, nibble) = (entries[entry] >> (value * bits) & ((1 << bits) - 1), nibble_of(value));
            book.words[entry] |= (number as u32) << (4 * nibble);
            book.halfwords[entry] |=
                number << if VALUES == 8 { nibble % 4 * 4 + nibble / 4 * 2 } else { [0, 8, 4, 12][value] };
            at += 1;
        }
        book
    }

    /// A block's four octets, from the `pairs` whose lanes each hold two of its codes. A pair of quads is one octet. The
    /// pairs of octets are 0 with 2, and 1 with 3.
    ///
    /// # Safety
    /// The codes must be below `N`, and there must be a block's at `pairs`.
    #[inline(always)]
    pub unsafe fn octets<L: Lanes>(&self, rows: Rows<L>, pairs: *const L::Int) -> [L::Int; 4] {
        let (lanes, mut octets) = (rows.lanes, [rows.lanes.int(0); 4]);
        unroll!(first in [0 1 2 3] below 16 / VALUES, {
            if const { N > L::MOST_PERMUTED } {
                let [low, high] = lanes.gather_pairs(&self.words, pairs.add(first).cast());
                if const { VALUES == 8 } {
                    (octets[first], octets[(first + 2) % 4]) = (low, high);
                } else {
                    octets[first] = lanes.or(low, lanes.shift_left(high, 4));
                }
            } else {
                let found = lanes.permute_pairs(&self.halfwords, pairs.add(first).read());
                if const { VALUES == 8 } {
                    unroll!(second in [0 1] {
                        let (low, high) = (rows.moved(found, 16 * second, 0x3333, 0), rows.moved(found, 16 * second + 2, 0x3333, 16));
                        octets[(first + 2 * second) % 4] = lanes.or(low, high);
                    });
                } else {
                    // The first quad's odd nibbles change places with the second's even ones.
                    let differences = lanes.and(lanes.xor(found, lanes.shift_right(found, 12)), lanes.int(0xf0f0));
                    octets[first] = lanes.xor(found, lanes.xor(differences, lanes.shift_left(differences, 12)));
                }
            }
        });
        octets
    }
}
