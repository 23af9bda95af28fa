// Products for a few tokens (grid x). A thread multiplies one group of one row, which depends on no other group; then
// one thread for each row folds its groups in order.

INLINE uint4 read_once(const u8 *at) {
    uint4 line;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(line.x), "=r"(line.y), "=r"(line.z), "=r"(line.w)
                 : "l"(at));
    return line;
}

template <int T> struct RowInRegisters {
    uint4 lines[Format<T>::LINES];
    u32 factor;

    INLINE void read(const u8 *tile, int row) {
        UNROLL for (int line = 0; line < Format<T>::LINES; line++)
            lines[line] = read_once(tile + line * LINE_BYTES + row * 16);
        if (T == Q6_K) factor = __ldg((const u16 *)(tile + Format<T>::LINES * LINE_BYTES) + row);
    }
    INLINE u32 word(int line, int index) const {
        uint4 words = lines[line < Format<T>::LINES ? line : 0];
        return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
    }
    INLINE u32 q6_k_factor() const { return factor; }
};

// The group's sum of terms, its factor, its sum of mins, and theirs.
template <int T> INLINE float4 multiply_group(const RowInRegisters<T> &row, const Group &input) {
    float sum = 0.0f, min_sum = 0.0f;
    UNROLL for (int block = 0; block < 8; block++) {
        int products[2] = {0, 0};
        UNROLL for (int half = 0; half < 2; half++) {
            int4 line = ((const int4 *)input.codes)[2 * block + half];
            int codes[4] = {line.x, line.y, line.z, line.w}, &total = products[T == Q6_K ? half : 0];
            UNROLL for (int quad = 0; quad < 4; quad++)
                total = __dp4a(codes_of<T>(row, block, half, quad), codes[quad], total);
        }
        float term = (float)products[0] * scale_of<T>(row, block, 0);
        if (T == Q6_K) term += (float)products[1] * scale_of<T>(row, block, 1);
        float2 scales = input.blocks[block];
        sum = fmaf(term, scales.x, sum);
        if (Format<T>::MINS) min_sum = fmaf(six_bits(row, block, 1), scales.y, min_sum);
    }
    float2 factors = factors_of<T>(row);
    return {sum, factors.x, min_sum, factors.y};
}

template <int T> INLINE float4 multiply_floats(const u8 *row, const float *input, int depth) {
    constexpr int VALUES = Format<T>::LINE_VALUES;
    float sum = 0.0f;
    for (int start = 0; start < depth; start += 32) {
        UNROLL for (int line = 0; line < 32 / VALUES; line++) {
            uint4 weights = __ldg((const uint4 *)(row + (start / VALUES + line) * LINE_BYTES));
            UNROLL for (int i = 0; i < VALUES; i += 4) {
                float4 x = *(const float4 *)(input + start + line * VALUES + i);
                sum = fmaf(float_of<T>(weights, i + 1), x.y, fmaf(float_of<T>(weights, i), x.x, sum));
                sum = fmaf(float_of<T>(weights, i + 3), x.w, fmaf(float_of<T>(weights, i + 2), x.z, sum));
            }
        }
    }
    return {sum, 1.0f, 0.0f, 0.0f};
}

// A thread block makes 16 rows. With GATED it makes 32 rows of both segments, which are one block of job.hidden.
// Shared memory has the input's groups, then a float4 for each row and group.
template <int T, bool GATED> INLINE void matvec_block(const Product &job, const Segment &segment) {
    using F = Format<T>;
    constexpr int TILES = GATED ? 4 : 1;
    const int token = blockIdx.x, block = blockIdx.y - segment.first_block, depth = job.input.width;
    const int groups = (depth + GROUP - 1) / GROUP, items = TILES * groups;
    const int row = threadIdx.x % TILE_ROWS, first = threadIdx.x / TILE_ROWS, step = blockDim.x / TILE_ROWS;
    Group *inputs = (Group *)shared_bytes;
    float4 *results = (float4 *)(inputs + groups);
    auto tile_of = [&](int item) {
        if (!GATED) return segment.tiles + ((u64)block * groups + item) * F::TILE_BYTES;
        int up = item >= 2 * groups;
        return job.segments[up].tiles + ((u64)(block - up) * 2 * groups + item) * F::TILE_BYTES;
    };

    RowInRegisters<F::FLOATS ? Q4_0 : T> weights;
    if (!F::FLOATS && first < items) weights.read(tile_of(first), row);
    for (int item = F::FLOATS ? first : first + step; item < items; item += step)
        for (int at = 128 * row; at < F::TILE_BYTES; at += 128 * TILE_ROWS) prefetch(tile_of(item) + at);
    await_previous();

    const int out_row = block * TILE_ROWS + threadIdx.x;
    const bool writes = !GATED && threadIdx.x < TILE_ROWS && out_row < segment.rows;
    float *out = segment.out + (u64)token * job.out_stride + out_row;
    float before = writes && job.add ? *out : 0.0f;
    if constexpr (F::FLOATS) {
        for (int item = first; item < items; item += step) {
            int start = item % groups * GROUP;
            const float *input = job.input.floats + (u64)token * depth + start;
            results[item * TILE_ROWS + row] =
                multiply_floats<T>(tile_of(item) + row * 16, input, min(GROUP, depth - start));
        }
    } else {
        constexpr int PIECES = sizeof(Group) / 16;
        for (int piece = threadIdx.x; piece < groups * PIECES; piece += blockDim.x) {
            const Group *from = job.input.groups + piece / PIECES * job.input.rows + token;
            start_copy(shared_address(inputs) + 16 * piece, (const uint4 *)from + piece % PIECES);
        }
        finish_copies();
        for (int item = first; item < items;) {
            results[item * TILE_ROWS + row] = multiply_group<T>(weights, inputs[GATED ? item % groups : item]);
            item += step;
            if (item < items) weights.read(tile_of(item), row);
        }
    }
    __syncthreads();

    float total = 0.0f;
    if (first < TILES) {
#pragma unroll 8
        for (int group = 0; group < groups; group++) {
            float4 result = results[(first * groups + group) * TILE_ROWS + row];
            total = fmaf(result.y, result.x, total);
            if (F::MINS) total = fmaf(result.w, result.z, total);
        }
    }
    if (writes) *out = job.add ? before + total : total;
    if constexpr (GATED) {
        __shared__ float4 totals[16];
        if (first < TILES) ((float *)totals)[threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x < 8)
            store_input(job.hidden, token, 32 * block + 4 * threadIdx.x,
                        times_silu(totals[8 + threadIdx.x], totals[threadIdx.x]));
    }
}

template <int... TYPES> INLINE void matvec(const Product &job) {
    let_next_start();
    const Segment &segment = own_segment(job);
    ((segment.type == TYPES ? matvec_block<TYPES, false>(job, segment) : void()), ...);
}

template <int T> INLINE void gated_matvec(const Product &job) {
    let_next_start();
    matvec_block<T, true>(job, job.segments[0]);
}
