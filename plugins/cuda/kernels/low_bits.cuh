// The types whose tiles hold the words of the host's panels as they are, so that they stay near the file's size.
// crates/kernels/src/formats says what packing has made of those words.
//
// A row's words fill its lines in order. Its f16 factor is the next word, or the tail where the last line is full. Q2_0
// and Q1_0 have several, which likewise follow the codes.
//
// A code book has a word for each four values, with a byte for each. An octet is eight values.

template <class Row> INLINE u32 word_of(const Row &row, int index) { return row.word(index / 4, index % 4); }

// The bits that `block` has among the `BITS` for each block that start at word `first`, and others above them.
template <int BITS, class Row> INLINE u32 bits_of_block(const Row &row, int first, int block) {
    return word_of(row, first + block * BITS / 32) >> block * BITS % 32;
}

// Replaces the top nibble by the eighth signs, which make the number of negative values in each octet even.
INLINE u32 with_parity(u32 signs) {
    u32 parity = signs << 4;
    UNROLL for (int bits = 16; bits >= 4; bits /= 2) parity ^= parity << bits;
    return signs & 0x0fffffff | parity & 0xf0000000;
}

// No magnitude is zero, so no carry leaves its byte.
INLINE u32 with_signs(u32 magnitudes, u32 signs, int octet, int second) {
    const u32 negative = signs >> (4 * second + octet) & EACH_BYTE;
    return (magnitudes ^ negative * 255) + negative;
}

// Takes `amount` from each byte, as signed bytes that do not overflow.
INLINE u32 lowered(u32 bytes, u32 amount) { return (bytes ^ 0x80808080) - amount * EACH_BYTE ^ 0x80808080; }

// Quad `second` of an octet of `block`.
template <int T, class Row> INLINE u32 from_book(const Row &row, int block, int octet, int second) {
    auto code = [&](int word, int byte, u32 high) { return word_of(row, word) >> 8 * byte & 255 | high << 8; };
    if constexpr (T == IQ1_S || T == IQ1_M) {
        const u32 rest = bits_of_block<16>(row, 8, block), own = rest >> (T == IQ1_S ? 3 : 4) * octet;
        const u32 raised = __ldg(IQ1_S_BOOK + 2 * code(block, octet, own & 7) + second);
        return lowered(raised, (T == IQ1_S ? rest >> 14 : own >> 2) & 2);
    } else if constexpr (T == IQ2_XXS || T == IQ2_XS) {
        const u32 rest = word_of(row, 2 * block + 1), high = T == IQ2_XS ? rest >> (28 + octet) & 1 : 0;
        const u32 *book = T == IQ2_XS ? IQ2_XS_BOOK : IQ2_XXS_BOOK;
        return with_signs(__ldg(book + 2 * code(2 * block, octet, high) + second), with_parity(rest), octet, second);
    } else if constexpr (T == IQ2_S) {
        const u32 high = bits_of_block<8>(row, 16, block) >> 2 * octet & 3;
        return with_signs(__ldg(IQ2_S_BOOK + 2 * code(block, octet, high) + second), word_of(row, 8 + block), octet, second);
    } else {
        const int word = 2 * block + octet / 2, byte = octet % 2 + 2 * second;
        if (T == IQ3_XXS)
            return with_signs(__ldg(IQ3_XXS_BOOK + code(word, byte, 0)), with_parity(word_of(row, 16 + block)), octet, second);
        const u32 high = bits_of_block<8>(row, 16, block) >> (octet / 2 * 4 + byte) & 1;
        return with_signs(__ldg(IQ3_S_BOOK + code(word, byte, high)), word_of(row, 18 + block), octet, second);
    }
}

// One ternary digit of each byte, which is a fraction of 256. Even and odd bytes are held apart, with room to grow.
INLINE u32 ternary_digits(u32 word, int place) {
    const u32 power = place == 4 ? 81 : 0x1b090301 >> 8 * place & 255;
    auto digits = [&](u32 bytes) { return ((bytes & 0x00ff00ff) * power & 0x00ff00ff) * 3 & 0x03000300; };
    return digits(word) >> 8 | digits(word >> 8);
}

template <int T, class Row> INLINE int packed_codes(const Row &row, int block, int half, int quad) {
    const int halves = 2 * block + half;
    if constexpr (Format<T>::BOOK) {
        return from_book<T>(row, block, 2 * half + quad / 2, quad % 2);
    } else if constexpr (T == NVFP4) {
        return look_up<MXFP4>(word_of(row, block / 2 * 9 + 1 + halves % 4 * 2 + quad % 2) >> quad / 2 * 4 & 15 * EACH_BYTE);
    } else if constexpr (T == Q1_0) {
        return lowered((word_of(row, block) >> (4 * half + quad) & EACH_BYTE) * 2, 1);
    } else if constexpr (T == TQ1_0) {
        const int word = halves < 10 ? 4 * half + quad : halves < 15 ? 8 + quad : 12;
        return lowered(ternary_digits(word_of(row, word), halves < 10 ? block : halves < 15 ? halves - 10 : quad), 1);
    } else {
        return lowered(word_of(row, halves) >> 2 * quad & 3 * EACH_BYTE, 1);
    }
}

// The f16 that covers `block`.
template <int T, class Row> INLINE float packed_factor(const Row &row, int block) {
    using F = Format<T>;
    const int index = block * 32 / F::STORED_VALUES;
    return from_f16((F::TAIL_BYTES ? row.tail() : word_of(row, F::WORDS + index / 2)) >> index % 2 * 16);
}

template <int T, class Row> INLINE float packed_scale(const Row &row, int block, int half) {
    auto odd = [](u32 steps) { return (float)(int)(2 * steps + 1); };
    if constexpr (T == IQ1_S) return odd(bits_of_block<16>(row, 8, block) >> 12 & 7);
    else if constexpr (T == IQ1_M)
        return odd(bits_of_block<4>(row, 12, block) >> 2 * half & 3 | (bits_of_block<2>(row, 13, block) >> half & 1) << 2);
    else if constexpr (T == IQ2_XXS) return odd(word_of(row, 2 * block + 1) >> 28);
    else if constexpr (T == IQ2_XS || T == IQ2_S) return odd(bits_of_block<8>(row, Format<T>::WORDS - 2, block) >> 4 * half & 15);
    else if constexpr (T == IQ3_XXS) return odd(word_of(row, 16 + block) >> 28);
    else if constexpr (T == IQ3_S) return odd(bits_of_block<4>(row, 26, block) & 15);
    else if constexpr (T == NVFP4) {
        // The table's values are doubled, so this is half of what an E4M3 stands for.
        const u32 bits = word_of(row, block / 2 * 9) >> 8 * (block % 2 * 2 + half) & 127;
        return bits < 8 ? (float)(int)bits * (1.0f / 1024.0f) : __uint_as_float((bits << 20) + (119 << 23));
    } else return packed_factor<T>(row, block);
}
