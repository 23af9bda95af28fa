// Turns the host's packed panels into tiles, so that the host keeps no second copy for the device to read.
//
// crates/kernels gives the panels' layout. For one group, the field at byte `o` of a row's stored blocks is at
// 32 * o + row * size. Offsets below are such an `o`.

struct PanelRow {
    const u8 *group;
    int row;

    INLINE u32 word(int at) const { return ((const u32 *)(group + 32 * at))[row]; }
    INLINE u32 half(int at) const { return ((const u16 *)(group + 32 * at))[row]; }
    // One byte of a word.
    INLINE u32 byte(int at) const { return word(at / 4 * 4) >> at % 4 * 8 & 255; }

    INLINE u32 nibbles(int at, int quad) const { return moved(word(at + quad % 4 * 4), quad / 4 * 4, 4, 0); }
    INLINE u32 pairs(int at, int block, int quad) const {
        return moved(word(at + block / 4 * 32 + 4 * quad), block % 4 * 2, 2, 0);
    }
    // The last quads are spliced together from the spare bits of the words that hold the first.
    INLINE u32 five_bits(int at, int quad) const {
        auto part = [&](int index, int shift) { return word(at + 4 * index) >> shift; };
        const u32 codes = quad < 5   ? part(quad, 0)
                          : quad < 7 ? part(2 * quad - 10, 3) ^ part(2 * quad - 9, 5)
                                     : part(4, 3) ^ part(1, 7) ^ part(3, 6);
        return codes & 31 * EACH_BYTE;
    }
    INLINE u32 six_bits(int at, int quad) const {
        return (quad < 3 ? word(at + 4 * quad) : word(at) >> 2 ^ word(at + 4) >> 4 ^ word(at + 8) >> 6) & 63 * EACH_BYTE;
    }
};

// What a panel has for STORED_VALUES of a row.
template <int T>
constexpr int STORED_BYTES = T == F32 ? 128 : Format<T>::FLOATS ? 64 : T == IQ4_XS ? 136 : T == Q8_0 ? 34
                           : T == Q6_K ? 210 : T == Q5_K ? 176 : T == Q4_K ? 144 : T == Q3_K ? 110 : T == Q2_K ? 84
                           : T == Q5_1 ? 24 : T == Q5_0 ? 22 : T == Q4_1 ? 20 : T == MXFP4 ? 17 : T == NVFP4 ? 36
                           : T == IQ1_M ? 56 : Format<T>::STORED_VALUES == GROUP ? 4 * Format<T>::WORDS + 2 : 18;

// Values 4 * quad to 4 * quad + 3 of a block, as the tile's planes hold them.
template <int T> INLINE u32 stored_codes(const PanelRow &row, int block, int quad) {
    const int own = block * STORED_BYTES<T>;
    switch (T) {
    case IQ4_XS: return row.nibbles(8 + 16 * block, quad);
    case Q8_0: return row.word(own + 2 + 4 * quad);
    case Q4_0: return row.nibbles(own + 2, quad) ^ 8 * EACH_BYTE;
    case Q4_1: return row.nibbles(own + 4, quad);
    case IQ4_NL: return row.nibbles(own + 2, quad);
    case MXFP4: return row.nibbles(own + 1, quad);
    case Q5_0: return row.five_bits(own + 2, quad) ^ 16 * EACH_BYTE;
    case Q5_1: return row.five_bits(own + 4, quad);
    case Q2_K: return row.pairs(16, block, quad);
    case Q3_K: return (row.pairs(32, block, quad) | moved(row.word(4 * quad), block, 1, 2)) ^ 4 * EACH_BYTE;
    case Q4_K: return row.nibbles(16 + 16 * block, quad);
    case Q5_K: return row.five_bits(16 + 20 * block, quad);
    default: return row.six_bits(24 * block + quad / 4 * 12, quad % 4) ^ 32 * EACH_BYTE;
    }
}

// Word `index` of a line that has each block's f16 at `at`, or MXFP4's exponent as a bf16.
template <int T> INLINE u32 block_floats(const PanelRow &row, int blocks, int at, int index) {
    auto of = [&](int block) -> u32 {
        if (block >= blocks) return 0;
        return T == MXFP4 ? row.group[32 * block * STORED_BYTES<T> + row.row] << 7 : row.half(block * STORED_BYTES<T> + at);
    };
    return of(2 * index) | of(2 * index + 1) << 16;
}

// Word `index` of line 0.
template <int T> INLINE u32 stored_scales(const PanelRow &row, int blocks, int index) {
    using F = Format<T>;
    if (!F::TWO_LEVELS) return block_floats<T>(row, blocks, 0, index);
    if (F::SIX_BIT_SCALES && index == 0) return row.half(0) | row.half(2) << 16;
    if (F::SIX_BIT_SCALES || T == Q2_K) return row.word(4 * index);
    if (T == Q6_K) return row.word(192 + 4 * index);
    if (T == IQ4_XS && index >= 2) return row.half(0);
    u32 four = 0;
    UNROLL for (int byte = 0; byte < 4; byte++) {
        const int i = 4 * index + byte;
        const u32 low = T == Q3_K ? row.byte(96 + i % 8) >> i / 8 * 4 : row.word(4) >> 4 * (i % 8);
        const u32 high = T == Q3_K ? row.byte(104 + i % 4) >> i / 4 * 2 : row.half(2) >> 2 * i;
        four |= (((low & 15) | (high & 3) << 4) - 32 & 255) << 8 * byte;
    }
    return four;
}

// Word `index` of line `line` of the plane that holds `BITS` of each code, from bit `from` on.
template <int T, int BITS> INLINE u32 plane_word(const PanelRow &row, int blocks, int from, int line, int index) {
    constexpr int QUADS = 8 / BITS;
    const int block = (4 * line + index) / BITS, within = (4 * line + index) % BITS;
    u32 word = 0;
    if (block < blocks) {
        UNROLL for (int field = 0; field < QUADS; field++) {
            const int quad = BITS == 4 ? within + 4 * field : within * QUADS + field;
            word |= moved(stored_codes<T>(row, block, quad), from, BITS, BITS * field);
        }
    }
    return word;
}

// Word `index` of a row that is AS_PACKED. From WORDS on, those are its f16s.
template <int T> INLINE u32 packed_word(const PanelRow &row, int blocks, int index) {
    using F = Format<T>;
    constexpr int BYTES = STORED_BYTES<T>, WORDS_IN_STORED = F::WORDS * F::STORED_VALUES / GROUP;
    constexpr bool FACTOR_FIRST = T != IQ1_M && T != TQ1_0 && T != TQ2_0 && T != NVFP4;
    auto exists = [&](int stored) { return stored * F::STORED_VALUES < 32 * blocks; };
    auto factor = [&](int stored) { return exists(stored) ? row.half(stored * BYTES + (FACTOR_FIRST ? 0 : BYTES - 2)) : 0; };
    if (index >= F::WORDS) return factor(2 * (index - F::WORDS)) | factor(2 * (index - F::WORDS) + 1) << 16;
    if (T == IQ1_M && index == 13) return row.half(52);
    const int stored = index / WORDS_IN_STORED;
    return exists(stored) ? row.word(stored * BYTES + 2 * FACTOR_FIRST + index % WORDS_IN_STORED * 4) : 0;
}

// The bytes that a panel has for its first `values` of each row.
template <int T> INLINE u64 panel_bytes(u64 values) { return values / Format<T>::STORED_VALUES * 32 * STORED_BYTES<T>; }

// A warp turns one group of one panel, which is at `stored`, into its two tiles. A lane is a row.
template <int T> INLINE void pack_group(const u8 *stored, u8 *tiles, int panel, int group, int depth) {
    using F = Format<T>;
    const int groups = (depth + GROUP - 1) / GROUP, lane = threadIdx.x % 32;
    const PanelRow row{stored, lane};
    const int blocks = F::STORED_VALUES == GROUP ? 8 : min(8, depth / 32 - 8 * group);
    u8 *tile = tiles + ((u64)(2 * panel + lane / TILE_ROWS) * groups + group) * F::TILE_BYTES;

    auto word = [&](int line, int index) -> u32 {
        if constexpr (F::FLOATS) {
            const int at = 16 * line + 4 * index;
            return at >= blocks * STORED_BYTES<T> ? 0 : T == F32 ? row.word(at) : row.half(at) | row.half(at + 2) << 16;
        } else if constexpr (F::AS_PACKED) {
            return packed_word<T>(row, blocks, 4 * line + index);
        } else {
            if (line == 0) return stored_scales<T>(row, blocks, index);
            if (line < F::TOP_LINE) return plane_word<T, F::LOW_BITS>(row, blocks, 0, line - 1, index);
            if constexpr (F::TOP_BITS > 0)
                if (line < F::TOP_LINE + 2 * F::TOP_BITS)
                    return plane_word<T, F::TOP_BITS>(row, blocks, F::LOW_BITS, line - F::TOP_LINE, index);
            return block_floats<T>(row, blocks, 2, index);
        }
    };
    // All the reads come first, so that they are in flight together.
    constexpr int AT_ONCE = F::FLOATS ? 8 : F::LINES;
    for (int first = 0; first < F::LINES; first += AT_ONCE) {
        uint4 lines[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            lines[i] = {word(first + i, 0), word(first + i, 1), word(first + i, 2), word(first + i, 3)};
        UNROLL for (int i = 0; i < AT_ONCE; i++) ((uint4 *)(tile + (first + i) * LINE_BYTES))[lane % TILE_ROWS] = lines[i];
    }
    u8 *tail = tile + F::LINES * LINE_BYTES + lane % TILE_ROWS * F::TAIL_BYTES;
    auto factors = [&]() -> u32 {
        if constexpr (F::AS_PACKED) return packed_word<T>(row, blocks, F::WORDS);
        else return T == Q2_K ? row.half(80) | row.half(82) << 16 : row.half(STORED_BYTES<T> - 2);
    };
    if constexpr (F::TAIL_BYTES == 4) *(u32 *)tail = factors();
    if constexpr (F::TAIL_BYTES == 2) *(u16 *)tail = factors();
}

constexpr int MOST_PIECES = 64;

struct Pack {
    const u8 *panels;        // Those of each piece in turn.
    u8 *tiles[MOST_PIECES];  // Where each piece goes.
    int panels_in_piece, depth;
};

// Grid y is the piece, and a warp takes one group of one panel.
template <int T> INLINE void pack(const Pack &job) {
    const int groups = (job.depth + GROUP - 1) / GROUP, item = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const int panel = item / groups, group = item % groups;
    if (panel >= job.panels_in_piece) return;
    const u64 first_value = (u64)(blockIdx.y * job.panels_in_piece + panel) * job.depth + group * GROUP;
    pack_group<T>(job.panels + panel_bytes<T>(first_value), job.tiles[blockIdx.y], panel, group, job.depth);
}

// One of the three stacks of matrices that make up a mixture's experts. Experts with no gate have no blocks in the first.
struct Stack {
    const u8 *panels;  // In the host's pinned memory.
    u64 offset;        // Of its tiles within an expert's weights.
    int panels_in_expert, depth, first_block, padding;
};

struct Fetch {
    Stack stacks[3];
    const int *experts;  // For each place in `room`, the expert to bring there, or -1.
    u8 *room;
    u64 expert_bytes;
};

// Shared memory takes the group first, so that each byte crosses the link once, in wide reads.
template <int T> INLINE void fetch_group(const Fetch &job, const Stack &stack, int expert) {
    const int groups = (stack.depth + GROUP - 1) / GROUP, item = blockIdx.x - stack.first_block;
    const int panel = item / groups, group = item % groups;
    const u64 first_value = (u64)(expert * stack.panels_in_expert + panel) * stack.depth + group * GROUP;
    const int bytes = panel_bytes<T>(min(GROUP, stack.depth - group * GROUP));
    start_copies(shared_bytes, stack.panels + panel_bytes<T>(first_value), bytes);
    finish_copies();
    pack_group<T>(shared_bytes, job.room + blockIdx.y * job.expert_bytes + stack.offset, panel, group, stack.depth);
}

// Reads the experts that a router has just asked for straight from the host. Grid y is the place, and a thread block is
// one warp.
template <int GATE, int UP, int DOWN> INLINE void fetch(const Fetch &job) {
    await_previous();
    let_next_start();
    const int expert = job.experts[blockIdx.y], block = blockIdx.x;
    if (expert < 0) return;
    if (block < job.stacks[1].first_block) fetch_group<GATE>(job, job.stacks[0], expert);
    else if (block < job.stacks[2].first_block) fetch_group<UP>(job, job.stacks[1], expert);
    else fetch_group<DOWN>(job, job.stacks[2], expert);
}
