//! The IQ types' code books as the kernels read them: a word for each four values, with a signed byte for each.

use widelane_quant::code_books::*;

/// The books as CUDA source.
pub fn source() -> String {
    // Eight times a weight whose eighth is added.
    let iq1_levels = IQ1_S_LEVELS.map(|level| 8 * level + 1);
    let books: [(&str, &[u16], &[i8], usize); 6] = [
        ("IQ1_S", &IQ1_S_BOOK, &iq1_levels, 8),
        ("IQ2_XXS", &IQ2_XXS_BOOK, &IQ2_XXS_LEVELS, 8),
        ("IQ2_XS", &IQ2_XS_BOOK, &IQ2_XS_LEVELS, 8),
        ("IQ2_S", &IQ2_S_BOOK, &IQ2_S_LEVELS, 8),
        ("IQ3_XXS", &IQ3_XXS_BOOK, &IQ3_XXS_LEVELS, 4),
        ("IQ3_S", &IQ3_S_BOOK, &IQ3_S_LEVELS, 4),
    ];
    let array = |(name, book, levels, values): (&str, &[u16], &[i8], usize)| {
        let bits = 16 / values;
        let value = |entry: u16, at: usize| levels[usize::from(entry) >> (at * bits) & ((1 << bits) - 1)] as u8;
        let bytes = Vec::from_iter(book.iter().flat_map(|&entry| (0..values).map(move |at| value(entry, at))));
        let words = bytes.as_chunks().0.iter().map(|&four| format!("{:#x},", u32::from_le_bytes(four)));
        format!("static __device__ const unsigned {name}_BOOK[] = {{{}}};\n", String::from_iter(words))
    };
    books.map(array).concat()
}
