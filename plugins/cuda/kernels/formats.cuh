// How weights lie on the device, and how they get there.
//
// A tile is 16 rows by 256 values; all tiles of 16 rows are adjacent. A tile is a list of lines, and a line has 16
// bytes of each row, so 16 threads that each own a row read it as one piece, and so does a warp that feeds the tensor
// cores. A weight takes the bits that it takes in the file. Rows are padded with zeros to a multiple of 32, and the
// depth to a multiple of 256.
//
//   line 0        the scales: the file's 16 bytes for Q4_K and Q5_K, 16 signed bytes for Q6_K, else 8 f16s
//   lines 1-8     a block of 32 each: byte i has value i in its low nibble and value 16 + i in its high one
//   lines 9-10    Q5: a word for each block, where bit q of byte b is the fifth bit of value 4q + b
//   lines 9-12    Q6_K: a word for each 16 values, where bits 2q, 2q + 1 of byte b are the top of value 4q + b;
//                 the 16 rows' f16 factors follow the lines
//
// Q8_0 has two lines for each block, and float types have only their values. Codes with an offset are kept in two's
// complement. They are unpacked to the top of a byte, which needs no sign extension, and the scale undoes the shift.

enum { F32 = 0, F16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 };

constexpr int TILE_ROWS = 16;
constexpr int LINE_BYTES = 16 * TILE_ROWS;

template <int T> struct Format {
    static constexpr bool FLOATS = T == F32 || T == F16 || T == BF16;
    static constexpr bool MINS = T == Q4_K || T == Q5_K;
    static constexpr bool TWO_LEVELS = MINS || T == Q6_K;
    static constexpr int LINES = T == F32                 ? 64
                                 : FLOATS                 ? 32
                                 : T == Q8_0              ? 17
                                 : T == Q6_K              ? 13
                                 : T == Q5_0 || T == Q5_K ? 11
                                                          : 9;
    static constexpr int TILE_BYTES = LINES * LINE_BYTES + (T == Q6_K ? 2 * TILE_ROWS : 0);
    // What the file has for 256 values.
    static constexpr int FILE_BYTES = TILE_BYTES / TILE_ROWS;
    static constexpr int LINE_VALUES = T == F32 ? 4 : 8;
};

// The functions below read one row of a tile through `Row`, which has word(line, index) and q6_k_factor().

// Values 4 * quad to 4 * quad + 3 of one half of a block, as signed bytes.
template <int T, class Row> INLINE int codes_of(const Row &row, int block, int half, int quad) {
    if (T == Q8_0) return row.word(1 + 2 * block + half, quad);
    u32 word = row.word(1 + block, quad);
    constexpr int SHIFT = T == Q4_0 ? 4 : T == Q5_0 ? 3 : T == Q6_K ? 2 : 0;
    u32 low = (half ? word >> (4 - SHIFT) : word << SHIFT) & 0x0f0f0f0fu << SHIFT;
    if (T == Q5_K) {
        u32 high = row.word(9 + block / 4, block % 4);
        return low | ((half ? high >> quad : high << (4 - quad)) & 0x10101010);
    }
    if (T == Q5_0) return low | (row.word(9 + block / 4, block % 4) << (7 - 4 * half - quad) & 0x80808080);
    if (T == Q6_K) return low | (row.word(9 + block / 2, block % 2 * 2 + half) << (6 - 2 * quad) & 0xc0c0c0c0);
    return low;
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

// What the integer sum of a block, or of one half of it for Q6_K, is multiplied by.
template <int T, class Row> INLINE float scale_of(const Row &row, int block, int half) {
    if (Format<T>::MINS) return six_bits(row, block, 0);
    if (T == Q6_K) return quarter_of(row.word(0, block / 2), block % 2 * 2 + half);
    return from_f16(row.word(0, block / 2) >> block % 2 * 16) * (T == Q4_0 ? 0.0625f : T == Q5_0 ? 0.125f : 1.0f);
}

// What a group's sum of terms and its sum of mins are multiplied by.
template <int T, class Row> INLINE float2 factors_of(const Row &row) {
    if (Format<T>::MINS) return {from_f16(row.word(0, 0)), -from_f16(row.word(0, 0) >> 16)};
    return {T == Q6_K ? from_f16(row.q6_k_factor()) : 1.0f, 0.0f};
}

template <int T> INLINE float float_of(uint4 line, int index) {
    u32 words[4] = {line.x, line.y, line.z, line.w};
    if (T == F32) return __uint_as_float(words[index % 4]);
    u32 bits = words[index / 2] >> index % 2 * 16;
    return T == F16 ? from_f16(bits) : __uint_as_float(bits << 16);
}

// Value i of a block, from a group as the file has it.
template <int T> INLINE u32 file_code(const u8 *group, int block, int i) {
    const u8 *own = group + block * (Format<T>::FILE_BYTES / 8);
    if (T == Q4_0) return (own[2 + i % 16] >> i / 16 * 4 & 15) ^ 8;
    if (T == Q5_0) return ((own[6 + i % 16] >> i / 16 * 4 & 15) | (own[2 + i / 8] >> i % 8 & 1) << 4) ^ 16;
    if (T == Q4_K) return group[16 + block / 2 * 32 + i] >> block % 2 * 4 & 15;
    if (T == Q5_K) return (group[48 + block / 2 * 32 + i] >> block % 2 * 4 & 15) | (group[16 + i] >> block & 1) << 4;
    u32 low = group[block / 4 * 64 + block % 2 * 32 + i] >> block % 4 / 2 * 4 & 15;
    return (low | (group[128 + block / 4 * 32 + i] >> block % 4 * 2 & 3) << 4) ^ 32;
}

struct Pack {
    const u8 *rows;  // As the file has them.
    u8 *tiles;       // Zeroed.
    int count, depth;
};

// A thread packs one group of one row.
template <int T> INLINE void pack(const Pack &job) {
    using F = Format<T>;
    let_next_start();
    await_previous();
    int groups = (job.depth + GROUP - 1) / GROUP, item = blockIdx.x * blockDim.x + threadIdx.x;
    int row = item / groups, index = item % groups, blocks = min(8, job.depth / 32 - 8 * index);
    if (row >= job.count) return;
    const u8 *group = job.rows + (u64)row * job.depth * F::FILE_BYTES / GROUP + index * F::FILE_BYTES;
    u8 *tile = job.tiles + ((u64)(row / TILE_ROWS) * groups + index) * F::TILE_BYTES;
    auto byte = [&](int at) -> u8 & { return tile[at / 16 * LINE_BYTES + row % TILE_ROWS * 16 + at % 16]; };
    if constexpr (F::FLOATS) {
        for (int at = 0; at < blocks * F::FILE_BYTES / 8; at++) byte(at) = group[at];
    } else {
        for (int at = 0; at < 2 * blocks; at++)
            byte(at) = group[F::MINS ? at : T == Q6_K ? 192 + at : at / 2 * (F::FILE_BYTES / 8) + at % 2];
        if (T == Q6_K) ((u16 *)(tile + F::LINES * LINE_BYTES))[row % TILE_ROWS] = group[208] | group[209] << 8;
        for (int block = 0; block < blocks; block++) {
            if (T == Q8_0) {
                for (int i = 0; i < 32; i++) byte(16 + 32 * block + i) = group[34 * block + 2 + i];
                continue;
            }
            u32 tops[2] = {0, 0};
            for (int i = 0; i < 16; i++) {
                u32 first = file_code<T>(group, block, i), second = file_code<T>(group, block, 16 + i);
                byte(16 + 16 * block + i) = (first & 15) | second << 4;
                int shift = i % 4 * 8 + i / 4 * (T == Q6_K ? 2 : 1);
                tops[0] |= first >> 4 << shift;
                tops[1] |= second >> 4 << shift;
            }
            if (T == Q6_K) *(uint2 *)&byte(144 + 8 * block) = {tops[0], tops[1]};
            if (T == Q5_0 || T == Q5_K) *(u32 *)&byte(144 + 4 * block) = tops[0] | tops[1] << 4;
        }
    }
}

// One of the matrices that a launch multiplies by the same input.
struct Segment {
    const u8 *tiles;
    float *out;
    int rows, type, first_block, padding;
};

struct Product {
    Segment segments[4];  // Unused ones have the largest first_block.
    Input input;
    Input hidden;  // Where a gated product goes.
    int out_stride;
    int add;  // Whether to add to `out`.
};

// The segment that a thread block works on; grid y counts blocks through all segments.
INLINE const Segment &own_segment(const Product &job) {
    int index = 0;
    UNROLL for (int next = 1; next < 4; next++) index += (int)blockIdx.y >= job.segments[next].first_block;
    return job.segments[index];
}
