// How weights lie on the device.
//
// A tile is 16 rows by 256 values; all tiles of 16 rows are adjacent. A tile is a list of lines, and a line has 16
// bytes of each row, so 16 threads that each own a row read it as one piece, and so does a warp that feeds the tensor
// cores. A weight takes about the bits that it takes in the file. Rows are padded to a multiple of 32, and the depth
// with zeros to a multiple of 256.
//
// Line 0 has the scales: the file's 16 bytes for Q4_K, Q5_K and Q2_K; 16 signed bytes for Q6_K and Q3_K; 8 signed bytes
// and the f16 factor for IQ4_XS; 8 bf16s for MXFP4; else 8 f16s. Then come the codes' low bits, and then their
// top bits, each as one of these planes:
//
//   bytes     16 lines, of half a block each
//   nibbles   8 lines, of a block each: byte i has value i in its low nibble and value 16 + i in its high one
//   pairs     4 lines, with a word for each 16 values: bits 2q and 2q + 1 of byte b belong to value 4q + b
//   bits      2 lines, with a word for each block: bit q of byte b belongs to value 4q + b
//
// Q4_1 and Q5_1 end with a line of 8 f16 mins. Types that scale halves end with a tail: the 16 rows' f16 factors. Float
// types have only their values. Codes with an offset are kept in two's complement. They are unpacked to the top of a
// byte, which needs no sign extension, and the scale undoes the shift.
//
// The types that are AS_PACKED have other lines, which low_bits.cuh gives.

enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13,
    Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23,
    IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42
};

constexpr int TILE_ROWS = 16;
constexpr int LINE_BYTES = 16 * TILE_ROWS;

template <int T> struct Format {
    static constexpr bool FLOATS = T == F32 || T == F16 || T == BF16;
    static constexpr bool BOOK = T == IQ1_S || T == IQ1_M || T == IQ2_XXS || T == IQ2_XS || T == IQ2_S || T == IQ3_XXS || T == IQ3_S;
    // How many words of a panel's group a row keeps as they are, without its f16s.
    static constexpr int WORDS = T == NVFP4 ? 36 : T == IQ3_S ? 27 : T == IQ3_XXS ? 24 : T == IQ2_S ? 20 : T == IQ2_XS ? 18
                               : T == IQ2_XXS || T == TQ2_0 || T == Q2_0 ? 16 : T == IQ1_M ? 14 : T == TQ1_0 ? 13
                               : T == IQ1_S ? 12 : T == Q1_0 ? 8 : 0;
    static constexpr bool AS_PACKED = WORDS > 0;
    static constexpr bool INDICES = T == IQ4_XS || T == IQ4_NL || T == MXFP4;
    static constexpr bool SIX_BIT_SCALES = T == Q4_K || T == Q5_K, FLOAT_MINS = T == Q4_1 || T == Q5_1;
    static constexpr bool MINS = SIX_BIT_SCALES || FLOAT_MINS || T == Q2_K;
    static constexpr bool K_HALVES = T == Q6_K || T == Q3_K || T == Q2_K;
    // How many parts of a block have a scale each.
    static constexpr int HALVES = K_HALVES || T == IQ1_M || T == IQ2_XS || T == IQ2_S || T == NVFP4 ? 2 : 1;
    static constexpr bool TWO_LEVELS = SIX_BIT_SCALES || K_HALVES || T == IQ4_XS || BOOK;
    // The length of the file's blocks; for floats, of the steps in which a row may end.
    static constexpr int STORED_VALUES = TWO_LEVELS || T == TQ1_0 || T == TQ2_0 ? GROUP : T == Q1_0 ? 128 : AS_PACKED ? 64 : 32;
    static constexpr int LOW_BITS = T == Q8_0 ? 8 : T == Q3_K || T == Q2_K ? 2 : 4;
    static constexpr int TOP_BITS = T == Q6_K ? 2 : T == Q5_0 || T == Q5_1 || T == Q5_K || T == Q3_K ? 1 : 0;
    static constexpr bool CENTRED = T == Q4_0 || T == Q5_0 || T == Q6_K || T == Q3_K;
    // How far a code is moved up within its byte.
    static constexpr int SHIFT = CENTRED ? 8 - LOW_BITS - TOP_BITS : 0;
    static constexpr int TOP_LINE = 1 + 2 * LOW_BITS;
    static constexpr int LINES = T == F32 ? 64 : FLOATS ? 32 : T == Q2_0 ? 5 : AS_PACKED ? (WORDS + 3) / 4
                               : TOP_LINE + 2 * TOP_BITS + FLOAT_MINS;
    static constexpr int TAIL_BYTES = T == Q2_K || T == Q1_0 ? 4 : K_HALVES || (WORDS == 4 * LINES && T != NVFP4) ? 2 : 0;
    static constexpr int TILE_BYTES = LINES * LINE_BYTES + TAIL_BYTES * TILE_ROWS;
    static constexpr int LINE_VALUES = T == F32 ? 4 : 8;
};

// One row's part of a tile's tail.
template <int T> INLINE u32 tail_of(const u8 *tile, int row) {
    const u8 *tail = tile + Format<T>::LINES * LINE_BYTES;
    return Format<T>::TAIL_BYTES == 4 ? ((const u32 *)tail)[row] : ((const u16 *)tail)[row];
}

constexpr u32 EACH_BYTE = 0x01010101;

// Moves a field of each byte from bit `from` to bit `to`, and clears the rest.
INLINE u32 moved(u32 word, int from, int bits, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) & ((1u << bits) - 1) * EACH_BYTE << to;
}

// Replaces each byte, which is below 16, by its entry among the table's signed bytes. MXFP4's are doubled.
template <int T> INLINE u32 look_up(u32 indices) {
    constexpr uint4 TABLE = T == MXFP4 ? uint4{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}
                                       : uint4{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535};
    const u32 nibbles = __byte_perm(indices | indices >> 4, 0, 0x4420), within = nibbles & 0x7777;
    const u32 lower = __byte_perm(TABLE.x, TABLE.y, within), upper = __byte_perm(TABLE.z, TABLE.w, within);
    return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

// The functions below read one row of a tile through `Row`, which has word(line, index) and tail().

template <int T, class Row> INLINE int packed_codes(const Row &row, int block, int half, int quad);
template <int T, class Row> INLINE float packed_scale(const Row &row, int block, int half);
template <int T, class Row> INLINE float packed_factor(const Row &row, int block);

// From the plane of `BITS` that starts at `line`, the fields of four values, at bit `to` of each byte.
template <int BITS, class Row> INLINE u32 from_plane(const Row &row, int line, int block, int half, int quad, int to) {
    if (BITS == 4) return moved(row.word(line + block, quad), 4 * half, 4, to);
    // In a GEMM the quad is not a constant, so these take one shift, whose direction does not depend on it.
    const u32 word = BITS == 2 ? row.word(line + block / 2, block % 2 * 2 + half) : row.word(line + block / 4, block % 4);
    const int from = BITS == 2 ? 2 * quad : 4 * half + quad;
    return __funnelshift_l(word, word, to - from) & ((1u << BITS) - 1) * EACH_BYTE << to;
}

// Values 4 * quad to 4 * quad + 3 of one half of a block, as signed bytes.
template <int T, class Row> INLINE int codes_of(const Row &row, int block, int half, int quad) {
    using F = Format<T>;
    if constexpr (F::AS_PACKED) {
        return packed_codes<T>(row, block, half, quad);
    } else if constexpr (F::LOW_BITS == 8) {
        return row.word(1 + 2 * block + half, quad);
    } else {
        u32 codes = from_plane<F::LOW_BITS>(row, 1, block, half, quad, F::SHIFT);
        if constexpr (F::TOP_BITS > 0)
            codes |= from_plane<F::TOP_BITS>(row, F::TOP_LINE, block, half, quad, F::SHIFT + F::LOW_BITS);
        return F::INDICES ? look_up<T>(codes) : codes;
    }
}

// A quarter of one signed byte of `four`. Floats from 2^21 on count in quarters, so this needs no conversion.
INLINE float quarter_of(u32 four, int byte) {
    return __uint_as_float(__byte_perm(four ^ 0x80808080, __float_as_uint(0x1p21f), 0x7440 + byte)) - (0x1p21f + 32);
}

// A scale (which 0) or a min (which 1) of Q4_K and Q5_K.
template <class Row> INLINE float six_bits(const Row &row, int block, int which) {
    u32 own = row.word(0, 1 + which);
    u32 four = block < 4 ? own & 0x3f3f3f3f : (row.word(0, 3) >> 4 * which & 0x0f0f0f0f) | (own >> 2 & 0x30303030);
    return (float)(int)__byte_perm(four, 0, 0x4440 + block % 4);
}

// Likewise for Q2_K.
template <class Row> INLINE float four_bits(const Row &row, int block, int half, int which) {
    return (float)(int)(row.word(0, block / 2) >> (block % 2 * 16 + half * 8 + which * 4) & 15);
}

// What the integer sum of a block, or of one of its HALVES, is multiplied by.
template <int T, class Row> INLINE float scale_of(const Row &row, int block, int half) {
    using F = Format<T>;
    constexpr float UNSHIFT = 1.0f / (1 << F::SHIFT);
    if constexpr (F::AS_PACKED) return packed_scale<T>(row, block, half);
    if (F::SIX_BIT_SCALES) return six_bits(row, block, 0);
    if (T == Q2_K) return four_bits(row, block, half, 0);
    if (F::K_HALVES) return quarter_of(row.word(0, block / 2), block % 2 * 2 + half) * (4 * UNSHIFT);
    if (T == IQ4_XS) return quarter_of(row.word(0, block / 4), block % 4) * 4.0f;
    const u32 bits = row.word(0, block / 2) >> block % 2 * 16;
    return T == MXFP4 ? __uint_as_float(bits << 16) * 0.5f : from_f16(bits) * UNSHIFT;
}

// What the scaled sum of the input's codes, in a block or one of its HALVES, is multiplied by.
template <int T, class Row> INLINE float min_of(const Row &row, int block, int half) {
    if (Format<T>::FLOAT_MINS) return from_f16(row.word(Format<T>::LINES - 1, block / 2) >> block % 2 * 16);
    return T == Q2_K ? four_bits(row, block, half, 1) : six_bits(row, block, 1);
}

// What a group's sum of terms and its sum of mins are multiplied by.
template <int T, class Row> INLINE float2 factors_of(const Row &row) {
    using F = Format<T>;
    if (!F::TWO_LEVELS) return {1.0f, 1.0f};
    if constexpr (F::BOOK) return {packed_factor<T>(row, 0) * (T == IQ3_S ? 1.0f : T == IQ3_XXS ? 0.25f : 0.125f), 0.0f};
    const u32 both = F::K_HALVES ? row.tail() : row.word(0, T == IQ4_XS ? 2 : 0);
    return {from_f16(both), F::MINS ? -from_f16(both >> 16) : 0.0f};
}

template <int T> INLINE float float_of(uint4 line, int index) {
    u32 words[4] = {line.x, line.y, line.z, line.w};
    if (T == F32) return __uint_as_float(words[index % 4]);
    u32 bits = words[index / 2] >> index % 2 * 16;
    return T == F16 ? from_f16(bits) : __uint_as_float(bits << 16);
}
