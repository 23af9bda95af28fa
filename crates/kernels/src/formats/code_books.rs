//! The IQ1, IQ2 and IQ3 types, whose codes each choose several weights from a code book.
//!
//! A group is [expanded](super::expanded) to nibbles. The low three bits of a nibble are the book's number for the value,
//! and the top bit is its sign, or in IQ1 the direction of its shift. Packing puts the sign of an
//! [octet](super::book)'s value in that value's nibble, at the bit that is the octet's place in its block, so that one
//! shift brings an octet's signs to the top.

use widelane_quant::code_books as books;

use super::book::{Book, nibble_of};
use super::format::offset_table;
use super::pack::{Plane, field, move_bits, rewrite};
use super::{Expanded, FloatField, Rows};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};
use crate::loops::lanes::{Lanes, forget_memory};

const TOP_BITS: u32 = 0x8888_8888;
const EVEN_BYTES: u32 = 0x00ff_00ff;

static IQ1_BOOK: Book<2048, 8> = Book::new(&books::IQ1_S_BOOK);
static IQ2_XXS_BOOK: Book<256, 8> = Book::new(&books::IQ2_XXS_BOOK);
static IQ2_XS_BOOK: Book<512, 8> = Book::new(&books::IQ2_XS_BOOK);
static IQ2_S_BOOK: Book<1024, 8> = Book::new(&books::IQ2_S_BOOK);
static IQ3_XXS_BOOK: Book<256, 4> = Book::new(&books::IQ3_XXS_BOOK);
static IQ3_S_BOOK: Book<512, 4> = Book::new(&books::IQ3_S_BOOK);

/// A table of the `levels`, and from 8 on of their negations.
const fn signed_table(levels: &[i8], offset: i32) -> Option<[u8; 16]> {
    let (mut values, mut at) = ([0; 16], 0);
    while at < levels.len() {
        (values[at], values[8 + at]) = (levels[at], -levels[at]);
        at += 1;
    }
    offset_table(values, offset)
}

/// Eight times a weight: -1, 0 or 1, with an eighth added or taken away.
const IQ1_VALUES: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];

/// Where the codes of a block have their bits above the eighth: `count` for each code, every `step` bits of `word`.
#[derive(Clone, Copy)]
struct HighBits<L: Lanes> {
    word: L::Int,
    count: usize,
    step: usize,
}

/// Codes `first` and `first + 2` among the four whose low bytes are in `low`.
#[inline(always)]
fn pair<L: Lanes>(rows: Rows<L>, (low, high): (L::Int, Option<HighBits<L>>), first: usize) -> L::Int {
    let (lanes, mut codes) = (rows.lanes, rows.moved(low, 8 * first, EVEN_BYTES, 0));
    if let Some(HighBits { word, count, step }) = high {
        codes = lanes.or(codes, rows.moved(word, first * step, (1 << count) - 1, 8));
        codes = lanes.or(codes, rows.moved(word, (first + 2) * step, (1 << count) - 1, 24));
    }
    codes
}

/// Replaces the top nibble by the eighth signs, which make the number of negative values in each octet even.
#[inline(always)]
fn with_parity<L: Lanes>(rows: Rows<L>, signs: L::Int) -> L::Int {
    let (lanes, mut parity) = (rows.lanes, rows.lanes.shift_left(signs, 4));
    unroll!(bits in [16 8 4] { parity = lanes.xor(parity, lanes.shift_left(parity, bits)) });
    lanes.or(rows.moved(signs, 0, 0x0fff_ffff, 0), rows.moved(parity, 28, 15, 28))
}

/// # Safety
/// `block` must be below 8.
#[inline(always)]
unsafe fn set_signed<L: Lanes>(lanes: L, out: Expanded<L>, block: usize, octets: [L::Int; 4], signs: L::Int) {
    unroll!(octet in [0 1 2 3] {
        let own = lanes.and(lanes.shift_left(signs, 3 - octet), lanes.int(TOP_BITS as i32));
        out.set_codes(block, octet, lanes.or(octets[octet], own));
    });
}

/// The bits that `block` has among the `bits` for each block that start at `offset`, and perhaps others above them.
///
/// # Safety
/// As for the methods of [`Rows`].
#[inline(always)]
unsafe fn bits_of_block<L: Lanes>(rows: Rows<L>, offset: usize, bits: usize, block: usize) -> L::Int {
    rows.lanes.shift_right(rows.word(offset + block * bits / 32 * 4), block * bits % 32)
}

/// Moves a word of `each` signs for each octet into nibbles. With seven, the top four bits stay where they are.
#[inline(always)]
fn recode_signs(plane: &mut Plane, each: usize) {
    move_bits(plane, |bit| if bit < 4 * each { 4 * nibble_of(bit % each) + bit / each } else { bit });
}

/// Declares a type of this file. Its scales are 1, 3, 5 and so on, and its factor is `$share` of the file's f16.
///
/// `$codes` is the low bytes of four codes, with their high bits: one of the `$words` that each block has. `$each_block`
/// then adds the signs and the scales.
macro_rules! code_book_type {
    ($name:ident $fields:tt, $table:expr, offset: $offset:literal, largest: $largest:literal, halves: $halves:literal,
     factor: $share:literal * $at:literal, book: $book:ident, |$rows:ident, $word:ident in $words:literal| $codes:expr,
     |$out:ident, $block:ident, $octets:ident| $each_block:block) => {
        record! {
            $name $fields
            const OFFSET: i32 = $offset;
            const LARGEST: i32 = $largest;
            const TABLE: Option<[u8; 16]> = $table;
            const TWO_LEVELS: bool = true;
            const HALVES: bool = $halves;
            fn fields(rows, block, quad) -> Int { rows.expanded_nibbles(block, quad) }
            fn scale(rows, block, half) -> Int { rows.expanded_scale(block, half) }
            fn factor(rows, _block) -> Float { rows.lanes.mul(rows.expanded_factor(), rows.lanes.float($share)) }
            expand($rows, $out) {
                let mut pairs = [$rows.lanes.int(0); 2 * $words * GROUP_BLOCKS];
                for $word in 0..$words * GROUP_BLOCKS {
                    let codes = $codes;
                    unroll!(first in [0 1] { pairs[2 * $word + first] = pair($rows, codes, first) });
                }
                // The codes are read back from memory, where a lane costs one load.
                forget_memory();
                $out.set_factor($rows.f16($at));
                for $block in 0..GROUP_BLOCKS {
                    let $octets = $book.octets($rows, pairs.as_ptr().add(2 * $words * $block));
                    $each_block
                }
            }
        }
    };
}

code_book_type!(IQ1_S {}, offset_table(IQ1_VALUES, 16), offset: 16, largest: 9, halves: false, factor: 0.125 * 0,
book: IQ1_BOOK, |rows, word in 1| {
    (rows.word(2 + 4 * word), Some(HighBits { word: bits_of_block(rows, 34, 16, word), count: 3, step: 3 }))
}, |out, block, octets| {
    let (lanes, rest) = (rows.lanes, bits_of_block(rows, 34, 16, block));
    set_signed(lanes, out, block, octets, lanes.shift_right_signed(lanes.shift_left(rest, 16), 31));
    out.set_odd_scale(block, 0, rows.moved(rest, 12, 7, 0));
});

code_book_type!(IQ1_M { words: 0..56, floats: &[FloatField::F16(54)], recode: Some(recode_iq1_m) },
offset_table(IQ1_VALUES, 16), offset: 16, largest: 9, halves: true, factor: 0.125 * 54, book: IQ1_BOOK, |rows, word in 1| {
    (rows.word(4 * word), Some(HighBits { word: bits_of_block(rows, 32, 16, word), count: 3, step: 4 }))
}, |out, block, octets| {
    let (lanes, rest) = (rows.lanes, bits_of_block(rows, 32, 16, block));
    unroll!(octet in [0 1 2 3] {
        let lowered = lanes.shift_right_signed(lanes.shift_left(rest, 28 - 4 * octet), 31);
        out.set_codes(block, octet, lanes.or(octets[octet], lanes.and(lowered, lanes.int(TOP_BITS as i32))));
    });
    let (low, high) = (bits_of_block(rows, 48, 4, block), lanes.shift_right(lanes.read_u16(rows.at(52, 2)), 2 * block));
    unroll!(half in [0 1] {
        out.set_odd_scale(block, half, lanes.or(rows.moved(low, 2 * half, 3, 0), rows.moved(high, half, 1, 2)));
    });
});

/// Turns the last two words into a word of the scales' low two bits, a halfword of their high bits, and the f16.
fn recode_iq1_m(planes: &mut [Plane]) {
    let [.., first, second] = planes else { unreachable!("the type has these planes") };
    let (mut high_bits, mut factors) = ([0_u16; PANEL_ROWS], [0_u16; PANEL_ROWS]);
    for row in 0..PANEL_ROWS {
        let file = u64::from(std::mem::take(&mut first[row])) | u64::from(second[row]) << 32;
        for half in 0..16 {
            let scale = file >> (half / 4 * 16 + half % 4 * 3);
            first[row] |= (scale as u32 & 3) << (2 * half);
            high_bits[row] |= (scale as u16 >> 2 & 1) << half;
        }
        factors[row] = (0..4).fold(0, |factor, part| factor | ((file >> (16 * part + 12)) as u16 & 15) << (4 * part));
    }
    *second = bytemuck::cast([high_bits, factors]);
}

const IQ2_TABLE: Option<[u8; 16]> = signed_table(&books::IQ2_XXS_LEVELS, 64);

code_book_type!(IQ2_XXS { recode: Some(recode_iq2_xxs) }, IQ2_TABLE, offset: 64, largest: 43, halves: false,
factor: 0.125 * 0, book: IQ2_XXS_BOOK, |rows, word in 1| (rows.word(2 + 8 * word), None), |out, block, octets| {
    let rest = rows.word(6 + 8 * block);
    set_signed(rows.lanes, out, block, octets, with_parity(rows, rest));
    out.set_odd_scale(block, 0, rows.lanes.shift_right(rest, 28));
});

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_iq2_xxs(planes: &mut [Plane]) {
    planes.iter_mut().skip(1).step_by(2).for_each(|plane| recode_signs(plane, 7));
}

/// Sets the scales of a block's halves from the nibbles at `offset`.
///
/// # Safety
/// As for the methods of [`Rows`] and of [`Expanded`].
#[inline(always)]
unsafe fn set_scales_of_halves<L: Lanes>(rows: Rows<L>, out: Expanded<L>, offset: usize, block: usize) {
    let both = bits_of_block(rows, offset, 8, block);
    unroll!(half in [0 1] { out.set_odd_scale(block, half, rows.moved(both, 4 * half, 15, 0)) });
}

code_book_type!(IQ2_XS { recode: Some(recode_iq2_xs) }, IQ2_TABLE, offset: 64, largest: 43, halves: true,
factor: 0.125 * 0, book: IQ2_XS_BOOK, |rows, word in 1| {
    let high = HighBits { word: rows.lanes.shift_right(rows.word(6 + 8 * word), 28), count: 1, step: 1 };
    (rows.word(2 + 8 * word), Some(high))
}, |out, block, octets| {
    set_signed(rows.lanes, out, block, octets, with_parity(rows, rows.word(6 + 8 * block)));
    set_scales_of_halves(rows, out, 66, block);
});

/// Gives each block the form of IQ2_XXS's, with the codes' ninth bits where that has its scale.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_iq2_xs(planes: &mut [Plane]) {
    rewrite::<{ 2 * GROUP_BLOCKS }, 2>(planes, |file, block| {
        (0..4).fold([0, 0], |[low, rest], octet| {
            let both = file(2 * block + octet / 2) >> (octet % 2 * 16);
            [
                low | (both & 255) << (8 * octet),
                rest | (both >> 9 & 127) << (7 * octet) | (both >> 8 & 1) << (28 + octet),
            ]
        })
    });
    recode_iq2_xxs(&mut planes[..2 * GROUP_BLOCKS]);
}

code_book_type!(IQ2_S { recode: Some(recode_iq2_s) }, IQ2_TABLE, offset: 64, largest: 43, halves: true,
factor: 0.125 * 0, book: IQ2_S_BOOK, |rows, word in 1| {
    (rows.word(2 + 4 * word), Some(HighBits { word: bits_of_block(rows, 66, 8, word), count: 2, step: 2 }))
}, |out, block, octets| {
    set_signed(rows.lanes, out, block, octets, rows.word(34 + 4 * block));
    set_scales_of_halves(rows, out, 74, block);
});

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_iq2_s(planes: &mut [Plane]) {
    planes[GROUP_BLOCKS..2 * GROUP_BLOCKS].iter_mut().for_each(|plane| recode_signs(plane, 8));
}

/// Swaps the middle two of each four codes, so that an octet's two are both even bytes or both odd ones.
#[inline(always)]
fn pair_quads(planes: &mut [Plane]) {
    for word in planes[..2 * GROUP_BLOCKS].as_flattened_mut() {
        *word = *word & 0xff00_00ff | *word >> 8 & 0xff00 | *word << 8 & 0x00ff_0000;
    }
}

code_book_type!(IQ3_XXS { recode: Some(recode_iq3_xxs) },
signed_table(&books::IQ3_XXS_LEVELS, 64), offset: 64, largest: 62, halves: false, factor: 0.25 * 0,
book: IQ3_XXS_BOOK, |rows, word in 2| (rows.word(2 + 4 * word), None), |out, block, octets| {
    let rest = rows.word(66 + 4 * block);
    set_signed(rows.lanes, out, block, octets, with_parity(rows, rest));
    out.set_odd_scale(block, 0, rows.lanes.shift_right(rest, 28));
});

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_iq3_xxs(planes: &mut [Plane]) {
    pair_quads(planes);
    planes[2 * GROUP_BLOCKS..].iter_mut().for_each(|plane| recode_signs(plane, 7));
}

code_book_type!(IQ3_S { recode: Some(recode_iq3_s) },
signed_table(&books::IQ3_S_LEVELS, 16), offset: 16, largest: 15, halves: false, factor: 1.0 * 0,
book: IQ3_S_BOOK, |rows, word in 2| {
    (rows.word(2 + 4 * word), Some(HighBits { word: bits_of_block(rows, 66, 4, word), count: 1, step: 1 }))
}, |out, block, octets| {
    set_signed(rows.lanes, out, block, octets, rows.word(74 + 4 * block));
    out.set_odd_scale(block, 0, rows.moved(bits_of_block(rows, 106, 4, block), 0, 15, 0));
});

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_iq3_s(planes: &mut [Plane]) {
    pair_quads(planes);
    let (ninth_bits, signs) = planes[2 * GROUP_BLOCKS..].split_at_mut(2);
    for word in ninth_bits.as_flattened_mut() {
        *word = field(*word, 0, 0x99) | field(*word, 1, 0x22) | field(*word, 0, 0x22) << 1;
    }
    signs[..GROUP_BLOCKS].iter_mut().for_each(|plane| recode_signs(plane, 8));
}
