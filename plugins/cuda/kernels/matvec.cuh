// Products for a few tokens, or for their picks of experts (grid x). A thread multiplies one group of one row, which
// depends on no other group; then one thread for each row folds its groups in order.

INLINE uint4 read_once(const u8 *at) {
    uint4 line;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(line.x), "=r"(line.y), "=r"(line.z), "=r"(line.w)
                 : "l"(at));
    return line;
}

template <int T> struct RowInRegisters {
    uint4 lines[Format<T>::LINES];
    u32 factors;

    INLINE void read(const u8 *tile, int row) {
        UNROLL for (int line = 0; line < Format<T>::LINES; line++)
            lines[line] = read_once(tile + line * LINE_BYTES + row * 16);
        if (Format<T>::TAIL_BYTES) factors = tail_of<T>(tile, row);
    }
    INLINE u32 word(int line, int index) const {
        uint4 words = lines[line < Format<T>::LINES ? line : 0];
        return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
    }
    INLINE u32 tail() const { return factors; }
};

// The group's sum of terms, its factor, its sum of mins, and theirs.
template <int T> INLINE float4 multiply_group(const RowInRegisters<T> &row, const Group &input) {
    using F = Format<T>;
    float sum = 0.0f, min_sum = 0.0f;
    UNROLL for (int block = 0; block < 8; block++) {
        const float2 scales = input.blocks[block];
        int products[2] = {0, 0};
        UNROLL for (int half = 0; half < 2; half++) {
            int4 line = ((const int4 *)input.codes)[2 * block + half];
            int codes[4] = {line.x, line.y, line.z, line.w}, &total = products[half % F::HALVES], code_sum = 0;
            UNROLL for (int quad = 0; quad < 4; quad++) {
                total = dot4(codes_of<T>(row, block, half, quad), codes[quad], total);
                if (T == Q2_K) code_sum = dot4(EACH_BYTE, codes[quad], code_sum);
            }
            if (T == Q2_K) min_sum = fmaf(min_of<T>(row, block, half), scales.x * (float)code_sum, min_sum);
        }
        float term = (float)products[0] * scale_of<T>(row, block, 0);
        if (F::HALVES == 2) term += (float)products[1] * scale_of<T>(row, block, 1);
        sum = fmaf(term, scales.x, sum);
        if (F::MINS && T != Q2_K) min_sum = fmaf(min_of<T>(row, block, 0), scales.y, min_sum);
    }
    float2 factors = factors_of<T>(row);
    return {sum, factors.x, min_sum, factors.y};
}

// A row of floats is one long chain of multiply-adds, so its next lines are kept on their way in a ring.
template <int T> struct FloatsInRegisters {
    static constexpr int AHEAD = 16;
    uint4 lines[AHEAD];
    const u8 *own;

    INLINE void start_line(int line) {
        uint4 &to = lines[line % AHEAD];
        asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                     : "l"(own + line * LINE_BYTES));
    }
    INLINE void read(const u8 *tile, int row) {
        own = tile + row * 16;
        UNROLL for (int line = 0; line < AHEAD; line++) start_line(line);
    }
    // For a whole warp. Each of a tile's 16 threads reads 16 of the input's values, and hands them to the others.
    INLINE float multiply(const float *input, int depth) {
        constexpr int VALUES = Format<T>::LINE_VALUES;
        const int first = threadIdx.x % TILE_ROWS * 16;
        float4 held[4];
        UNROLL for (int i = 0; i < 4; i++) held[i] = first < depth ? ((const float4 *)(input + first))[i] : float4{};
        float sum = 0.0f;
        UNROLL for (int at = 0; at < GROUP; at++) {
            const float4 four = held[at % 16 / 4];
            const float value = at % 4 == 0 ? four.x : at % 4 == 1 ? four.y : at % 4 == 2 ? four.z : four.w;
            const float x = __shfl_sync(WHOLE_WARP, value, at / 16, TILE_ROWS);
            const int line = at / VALUES;
            if (at / 32 * 32 < depth) sum = fmaf(float_of<T>(lines[line % AHEAD], at % VALUES), x, sum);
            if (at % VALUES == VALUES - 1 && line + AHEAD < Format<T>::LINES) start_line(line + AHEAD);
        }
        return sum;
    }
};

// A thread block makes 16 rows. With GATED it makes 32 rows of both segments, which are one block of job.hidden.
// Shared memory has the input's groups, then a float4 for each row and group.
template <int T, bool GATED> INLINE void matvec_block(const Product &job, const Segment &segment) {
    using F = Format<T>;
    constexpr int TILES = GATED ? 4 : 1;
    const u8 *expert = job.routes ? ((const Pick *)job.routes)[blockIdx.x].weights : nullptr;
    // A kernel that ended without waiting would let the next one overtake the one before it.
    if (job.routes && !expert) return await_previous();
    const int slot = blockIdx.x, token = job.routes ? slot / job.picks_for_input : slot;
    const int block = blockIdx.y - segment.first_block, depth = job.input.width;
    const int groups = (depth + GROUP - 1) / GROUP, items = TILES * groups;
    const int row = threadIdx.x % TILE_ROWS, first = threadIdx.x / TILE_ROWS, step = blockDim.x / TILE_ROWS;
    Group *inputs = (Group *)shared_bytes;
    float4 *results = (float4 *)(inputs + groups);
    auto tile_of = [&](int item) {
        if (!GATED) return segment.tiles + (u64)expert + ((u64)block * groups + item) * F::TILE_BYTES;
        int up = item >= 2 * groups;
        return job.segments[up].tiles + (u64)expert + ((u64)(block - up) * 2 * groups + item) * F::TILE_BYTES;
    };

    RowInRegisters<F::FLOATS ? Q4_0 : T> weights;
    FloatsInRegisters<F::FLOATS ? T : F32> floats;
    if constexpr (F::FLOATS) floats.read(tile_of(min(first, items - 1)), row);
    else if (first < items) weights.read(tile_of(first), row);
    for (int item = F::FLOATS ? first : first + step; item < items; item += step)
        for (int at = 128 * row; at < F::TILE_BYTES; at += 128 * TILE_ROWS) prefetch(tile_of(item) + at);
    await_previous();

    const int out_row = block * TILE_ROWS + threadIdx.x;
    const bool writes = !GATED && threadIdx.x < TILE_ROWS && out_row < segment.rows;
    float *out = segment.out + (u64)slot * job.out_stride + out_row;
    float before = writes && job.add ? *out : 0.0f;
    if constexpr (F::FLOATS) {
        // A warp has two items. One that is past the end repeats the last, so that the warp stays whole.
        for (int item = first; item / 2 * 2 < items; item += step) {
            const int within = min(item, items - 1), start = within % groups * GROUP;
            if (item != first) floats.read(tile_of(within), row);
            const float sum = floats.multiply(job.input.floats + (u64)token * depth + start, depth - start);
            if (item < items) results[item * TILE_ROWS + row] = {sum, 1.0f, 0.0f, 0.0f};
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
    if (writes && !is_plain(segment)) total = finished(job, segment, out_row, total);
    if (writes) *out = job.add ? before + total : total;
    if constexpr (GATED) {
        __shared__ float4 totals[16];
        if (first < TILES) {
            const Segment &own = job.segments[first / 2];
            ((float *)totals)[threadIdx.x] = is_plain(own) ? total : finished(job, own, 32 * block + threadIdx.x % 32, total);
        }
        __syncthreads();
        if (threadIdx.x < 8)
            store_input(job.hidden, slot, 32 * block + 4 * threadIdx.x,
                        gated(totals[8 + threadIdx.x], totals[threadIdx.x], job.activation));
    }
}

template <int... TYPES> INLINE void matvec(const Product &job) {
    start_product(job);
    const Segment &segment = own_segment(job);
    ((segment.type == TYPES ? matvec_block<TYPES, false>(job, segment) : void()), ...);
}

template <int T> INLINE void gated_matvec(const Product &job) {
    start_product(job);
    matvec_block<T, true>(job, job.segments[0]);
}
