// Products for many tokens. A warp makes 32 rows by 32 tokens, and a thread block is (32, row warps, token warps).
// As the tensor cores lay it out, a lane has rows lane / 4 + 8r and tokens 8n + 2 (lane % 4) + c.
//
// One int8 MMA gives a block's exact integer sums. They start from the bits of ROUNDER, so the result reads as the
// float ROUNDER + sum, and fma(that, scale, -ROUNDER * scale) is sum * scale, rounded once, with no conversion.
// ROUNDER * scale is exact, since the two have 2 and at most 11 significant bits.

typedef float WarpTile[4][8];

template <int T> struct RowInShared {
    const u8 *tile;
    int row;

    INLINE u32 word(int line, int index) const { return ((const u32 *)(tile + line * LINE_BYTES + row * 16))[index]; }
    INLINE u32 tail() const { return tail_of<T>(tile, row); }
};

// The tokens of a thread block, within the input's rows.
struct Span {
    int first, end;
};

INLINE void multiply_32(float (&out)[4], const int (&upper)[2], const int (&lower)[2], int first, int second) {
    int sums[4];
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, "
        "%10};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(first), "r"(second),
          "r"(__float_as_int(ROUNDER)));
    UNROLL for (int i = 0; i < 4; i++) out[i] = __int_as_float(sums[i]);
}

INLINE void multiply_16(float (&out)[4], int upper, int lower, int codes) {
    int sums[4];
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(upper), "r"(lower), "r"(codes), "r"(__float_as_int(ROUNDER)));
    UNROLL for (int i = 0; i < 4; i++) out[i] = __int_as_float(sums[i]);
}

// Adds one group to `totals`, from two tiles and 32 tokens in shared memory.
template <int T> INLINE void add_group(WarpTile &totals, const u8 *tiles, const Group *tokens) {
    using F = Format<T>;
    constexpr int HALVES = F::HALVES;
    const int lane = threadIdx.x, quad = lane % 4;
    auto row = [&](int r) { return RowInShared<T>{tiles + r / 2 * F::TILE_BYTES, lane / 4 + r % 2 * 8}; };
    const u32 own_codes = shared_address(tokens[lane / 16 * 8 + lane % 8].codes + lane / 8 % 2 * 4);
    WarpTile sums = {}, min_sums = {};
    UNROLL for (int block = 0; block < 8; block++) {
        int weights[4][2];
        float scales[4][HALVES], biases[4][HALVES], mins[4][HALVES];
        UNROLL for (int r = 0; r < 4; r++) {
            UNROLL for (int half = 0; half < 2; half++) weights[r][half] = codes_of<T>(row(r), block, half, quad);
            UNROLL for (int half = 0; half < HALVES; half++) {
                scales[r][half] = scale_of<T>(row(r), block, half);
                biases[r][half] = -ROUNDER * scales[r][half];
                if (F::MINS) mins[r][half] = min_of<T>(row(r), block, half);
            }
        }
        // For each 8 tokens, each half of the block.
        int codes[4][2];
        UNROLL for (int n = 0; n < 4; n += 2)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(codes[n][0]), "=r"(codes[n][1]), "=r"(codes[n + 1][0]), "=r"(codes[n + 1][1])
                         : "r"(own_codes + 8 * n * (int)sizeof(Group) + 32 * block));
        UNROLL for (int n = 0; n < 4; n++) {
            float2 inputs[2] = {tokens[8 * n + 2 * quad].blocks[block], tokens[8 * n + 2 * quad + 1].blocks[block]};
            // Q2_K has a min for each half of a block, so it needs the sum of each half's codes.
            float scaled_sums[2][2] = {{inputs[0].y, inputs[1].y}};
            if constexpr (T == Q2_K) {
                UNROLL for (int half = 0; half < 2; half++) {
                    float code_sums[4];
                    multiply_16(code_sums, EACH_BYTE, EACH_BYTE, codes[n][half]);
                    UNROLL for (int c = 0; c < 2; c++) scaled_sums[half][c] = inputs[c].x * (code_sums[c] - ROUNDER);
                }
            }
            UNROLL for (int top = 0; top < 4; top += 2) {
                float products[HALVES][4];
                if constexpr (HALVES == 1)
                    multiply_32(products[0], weights[top], weights[top + 1], codes[n][0], codes[n][1]);
                else
                    UNROLL for (int half = 0; half < 2; half++)
                        multiply_16(products[half], weights[top][half], weights[top + 1][half], codes[n][half]);
                UNROLL for (int i = 0; i < 4; i++) {
                    int r = top + i / 2, column = 2 * n + i % 2;
                    float term = fmaf(products[0][i], scales[r][0], biases[r][0]);
                    if constexpr (HALVES == 2) term += fmaf(products[1][i], scales[r][1], biases[r][1]);
                    sums[r][column] = fmaf(term, inputs[i % 2].x, sums[r][column]);
                    if constexpr (F::MINS) {
                        UNROLL for (int half = 0; half < HALVES; half++)
                            min_sums[r][column] = fmaf(mins[r][half], scaled_sums[half][i % 2], min_sums[r][column]);
                    }
                }
            }
        }
    }
    UNROLL for (int r = 0; r < 4; r++) {
        float2 factors = factors_of<T>(row(r));
        UNROLL for (int column = 0; column < 8; column++) {
            totals[r][column] = fmaf(factors.x, sums[r][column], totals[r][column]);
            if (F::MINS) totals[r][column] = fmaf(factors.y, min_sums[r][column], totals[r][column]);
        }
    }
}

// Shared memory has two stages, each with the block's tokens and then its tiles. One fills while the other is used.
template <int T>
INLINE void multiply_codes(WarpTile &totals, const Input &input, Span span, const u8 *tiles, int groups) {
    constexpr int TILE_BYTES = Format<T>::TILE_BYTES;
    const int token_bytes = blockDim.z * 32 * sizeof(Group);
    const int stage_bytes = token_bytes + blockDim.y * 2 * TILE_BYTES,
              own_tiles = token_bytes + threadIdx.y * 2 * TILE_BYTES;
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * 32 + threadIdx.x,
              threads = 32 * blockDim.y * blockDim.z;
    const int live_bytes = (span.end - span.first) * sizeof(Group);
    const u32 shared = settled_shared_address(shared_bytes), tiles_to = shared + own_tiles + 16 * threadIdx.x;
    const u8 *next_tiles = tiles + 16 * threadIdx.x, *next_tokens = (const u8 *)(input.groups + span.first);
    // Two warps with the same rows fetch a tile each.
    const bool fetches[2] = {threadIdx.z == 0, threadIdx.z == blockDim.z - 1};
    auto fetch_tiles = [&](int stage) {
        UNROLL for (int tile = 0; tile < 2; tile++) {
            if (!fetches[tile]) continue;
            const u8 *from = next_tiles + tile * groups * TILE_BYTES;
            UNROLL for (int at = 0; at < TILE_BYTES; at += 512)
                if (at + 512 <= TILE_BYTES || at + 16 * threadIdx.x < TILE_BYTES)
                    start_copy(tiles_to + stage + tile * TILE_BYTES + at, from + at);
        }
        next_tiles += TILE_BYTES;
    };
    auto fetch_tokens = [&](int stage) {
#pragma unroll 1
        for (int at = 16 * thread; at < live_bytes; at += 16 * threads)
            start_copy(shared + stage + at, next_tokens + at);
        next_tokens += input.rows * sizeof(Group);
    };
    fetch_tiles(0);
    await_previous();
    fetch_tokens(0);
    for (int group = 0, stage = 0; group < groups; group++, stage = stage_bytes - stage) {
        finish_copies();
        if (group + 1 < groups) fetch_tiles(stage_bytes - stage), fetch_tokens(stage_bytes - stage);
        // Counted in 16 bytes, so that the compiler knows that it may merge loads.
        const uint4 *ready = (const uint4 *)shared_bytes + stage / 16;
        if (span.first + 32 * threadIdx.z < span.end)
            add_group<T>(totals, (const u8 *)(ready + own_tiles / 16), (const Group *)ready + 32 * threadIdx.z);
    }
}

// Each output is a chain of IEEE operations, which tensor cores cannot make.
template <int T>
INLINE void multiply_float_tiles(WarpTile &totals, const Input &input, Span span, const u8 *tiles, int groups, int token) {
    using F = Format<T>;
    await_previous();
    for (int group = 0; group < groups; group++) {
        WarpTile sums = {};
        for (int line = 0; line < min(GROUP, input.width - group * GROUP) / F::LINE_VALUES; line++) {
            uint4 weights[4];
            UNROLL for (int r = 0; r < 4; r++) {
                const u8 *tile = tiles + (r / 2 * groups + group) * F::TILE_BYTES;
                weights[r] = __ldg((const uint4 *)(tile + line * LINE_BYTES) + threadIdx.x / 4 + r % 2 * 8);
            }
            UNROLL for (int column = 0; column < 8; column++) {
                u64 row = min(token + column / 2 * 8 + column % 2, span.end - 1);
                UNROLL for (int i = 0; i < F::LINE_VALUES; i += 4) {
                    float4 x =
                        *(const float4 *)(input.floats + row * input.width + group * GROUP + line * F::LINE_VALUES + i);
                    UNROLL for (int r = 0; r < 4; r++) {
                        float &sum = sums[r][column];
                        sum = fmaf(float_of<T>(weights[r], i + 1), x.y, fmaf(float_of<T>(weights[r], i), x.x, sum));
                        sum = fmaf(float_of<T>(weights[r], i + 3), x.w, fmaf(float_of<T>(weights[r], i + 2), x.z, sum));
                    }
                }
            }
        }
        UNROLL for (int r = 0; r < 4; r++)
            UNROLL for (int column = 0; column < 8; column++) totals[r][column] += sums[r][column];
    }
}

template <int T> INLINE void gemm_block(const Product &job, const Segment &segment) {
    const int groups = (job.input.width + GROUP - 1) / GROUP;
    const int panel = (blockIdx.y - segment.first_block) * blockDim.y + threadIdx.y;
    const int most = blockDim.z * 32, first = blockIdx.x * most;
    const Batch batch = job.routes ? ((const Batch *)job.routes)[blockIdx.x] : Batch{nullptr, first, min(most, job.input.rows - first)};
    // A kernel that ended without waiting would let the next one overtake the one before it.
    if (batch.count == 0) return await_previous();
    const Span span{batch.first, batch.first + batch.count};
    const int first_token = span.first + threadIdx.z * 32 + threadIdx.x % 4 * 2;
    // A warp past the last rows repeats them, so that it keeps its part in the copies and barriers.
    const u8 *tiles = segment.tiles + (u64)batch.weights +
                      (u64)min(panel, (segment.rows - 1) / 32) * 2 * groups * Format<T>::TILE_BYTES;
    WarpTile totals = {};
    if constexpr (Format<T>::FLOATS)
        multiply_float_tiles<T>(totals, job.input, span, tiles, groups, first_token);
    else
        multiply_codes<T>(totals, job.input, span, tiles, groups);

    auto each_output = [&](auto visit) {
        UNROLL for (int column = 0; column < 8; column++)
            UNROLL for (int r = 0; r < 4; r++) {
                int token = first_token + column / 2 * 8 + column % 2, row = 32 * panel + threadIdx.x / 4 + 8 * r;
                if (token < span.end && row < segment.rows)
                    visit(segment.out[(u64)token * job.out_stride + row], totals[r][column], row);
            }
    };
    if (!is_plain(segment)) each_output([&](float &, float &total, int row) { total = finished(job, segment, row, total); });
    // All the reads come first, so that they are in flight together.
    if (job.add) each_output([](float &out, float &total, int) { total += out; });
    each_output([](float &out, float &total, int) { out = total; });
}

template <int... TYPES> INLINE void gemm(const Product &job) {
    start_product(job);
    const Segment &segment = own_segment(job);
    ((segment.type == TYPES ? gemm_block<TYPES>(job, segment) : void()), ...);
}
