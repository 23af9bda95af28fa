// Attention. A warp works out one block of 64 positions for some queries: a lane is two keys for the scores, and
// pairs of channels for the values. Blocks are merged in order, by the warp itself in a prompt, and by merge_heads
// when each block has had a thread block of its own.
//
// A KV head's block has keys as [SIZE / 8][64][8], then values as [64][SIZE]. With BYTES 2 they are f16. With BYTES 1
// they are signed bytes, and the keys' and then the values' 64 scales follow. Positions that have not been written
// hold anything, and are never used.

struct Attend {
    const Part *parts;
    const float *rows;  // Each is `stride` long, and starts with the queries, each followed by any gate.
    const float *angles;
    const float *query_bias, *key_bias, *value_bias, *query_norm, *key_norm, *sinks;
    // For each row, head and slot: SIZE unnormalised values, the peak, the total, and two floats of padding.
    float *partials;
    u64 page_offset;  // Of this layer.
    Input out;
    int heads, kv_heads, rotated, adjacent_pairs, gated;
    int slots;  // One for each block that a query may see; or 0, for a single one with all blocks merged.
    int stride, keys_at, values_at;  // With keys_at 0, the sublayer only reads the cache.
    int window;                      // Or 0 for none.
    float query_epsilon, key_epsilon, scale;
    float value_epsilon;  // Or 0 for no norm.
};

template <int BYTES> struct Stored { typedef u16 Element; };
template <> struct Stored<1> { typedef signed char Element; };

// The first position that the query at `position` sees.
INLINE int first_seen(const Attend &job, int position) { return job.window ? max(0, position + 1 - job.window) : 0; }

// The keys that a query sees, counted from a block's start. Either end may lie outside the block.
struct Visible {
    int from, to;

    INLINE Visible() {}
    INLINE Visible(const Attend &job, int position, int block)
        : from(first_seen(job, position) - block * KV_BLOCK), to(position + 1 - block * KV_BLOCK) {}
    INLINE bool has(int key) const { return from <= key && key < to; }
    INLINE bool has_any() const { return from < KV_BLOCK && to > 0; }
};

template <int SIZE, int BYTES> struct Heads {
    typedef typename Stored<BYTES>::Element Element;
    static constexpr int SCALE_BYTES = BYTES == 1 ? 2 * KV_BLOCK * 4 : 0;
    static constexpr int BLOCK_BYTES = 2 * KV_BLOCK * SIZE * BYTES + SCALE_BYTES;
    static constexpr int PARTIAL = SIZE + 4;
    // Values in a lane when a head is spread over a warp singly, and in pairs.
    static constexpr int SINGLES = (SIZE + 31) / 32, PAIRS = (SIZE + 63) / 64;

    const Attend &job;
    const int lane = threadIdx.x % 32;

    INLINE int query_stride() const { return job.gated ? 2 * SIZE : SIZE; }
    INLINE const float *row_of(int row) const { return job.rows + (u64)row * job.stride; }
    static INLINE int key_index(int slot, int channel) { return (channel / 8 * KV_BLOCK + slot) * 8 + channel % 8; }
    static INLINE int value_index(int slot, int channel) { return (KV_BLOCK + slot) * SIZE + channel; }
    static INLINE float *scales_of(const u8 *block) { return (float *)(block + BLOCK_BYTES - SCALE_BYTES); }
    INLINE u8 *block_of(const Part &part, int block, int kv_head) const {
        return part.pages[block] + job.page_offset + kv_head * BLOCK_BYTES;
    }
    INLINE float *partial_of(int row, int head, int slot) const {
        return job.partials + (((u64)row * job.heads + head) * max(job.slots, 1) + slot) * PARTIAL;
    }

    // A warp gives a head its bias, norm and rotation, and leaves it in shared memory.
    INLINE void prepare(float *out, int row, const float *head, const float *bias, const float *norm,
                        float epsilon) const {
        const float *angles = job.angles + (u64)row * job.rotated;
        float values[SINGLES], squares = 0.0f;
        UNROLL for (int i = 0; i < SINGLES; i++) {
            int at = lane + 32 * i;
            values[i] = at >= SIZE ? 0.0f : bias ? head[at] + bias[at] : head[at];
            squares = fmaf(values[i], values[i], squares);
        }
        float factor = norm ? norm_factor(squares, SIZE, epsilon) : 1.0f;
        UNROLL for (int i = 0; i < SINGLES; i++) {
            int at = lane + 32 * i;
            if (at < SIZE) out[at] = norm ? values[i] * factor * norm[at] : values[i];
        }
        __syncwarp();
        const int pairs = job.rotated / 2;
        for (int pair = lane; pair < pairs; pair += 32) {
            int first = job.adjacent_pairs ? 2 * pair : pair, second = first + (job.adjacent_pairs ? 1 : pairs);
            float x = out[first], y = out[second], cosine = angles[pair], sine = angles[pairs + pair];
            out[first] = x * cosine - y * sine;
            out[second] = x * sine + y * cosine;
        }
        __syncwarp();
    }

    INLINE void prepare_query(float *out, int row, int head) const {
        int start = head * query_stride();
        prepare(out, row, row_of(row) + start, job.query_bias ? job.query_bias + start : nullptr, job.query_norm,
                job.query_epsilon);
        for (int at = lane; at < SIZE; at += 32) out[at] *= job.scale;
        __syncwarp();
    }

    // A warp gives a row's value its bias and norm. Lanes past the head's end get zeros.
    INLINE void prepare_value(float (&values)[SINGLES], int row, int kv_head) const {
        float squares = 0.0f;
        UNROLL for (int i = 0; i < SINGLES; i++) {
            const int at = kv_head * SIZE + lane + 32 * i;
            values[i] = lane + 32 * i < SIZE ? row_of(row)[job.values_at + at] : 0.0f;
            if (job.value_bias && lane + 32 * i < SIZE) values[i] += job.value_bias[at];
            squares = fmaf(values[i], values[i], squares);
        }
        if (job.value_epsilon == 0.0f) return;
        const float factor = norm_factor(squares, SIZE, job.value_epsilon);
        UNROLL for (int i = 0; i < SINGLES; i++) values[i] *= factor;
    }

    // Half precision saturates, so it can hold an infinity; a scale cannot.
    static INLINE bool is_storable(float value) { return BYTES == 2 ? value == value : fabsf(value) < -minus_infinity(); }

    // A warp writes a row's key into `block`, and into `copy` unless that is null. A value that cannot be stored makes
    // the key NaN instead, because a query masks the keys that it does not see, but multiplies their values by zero.
    INLINE void store_key(u8 *block, u8 *copy, int slot, int row, int kv_head, float *scratch) const {
        float head[SINGLES];
        prepare_value(head, row, kv_head);
        prepare(scratch, row, row_of(row) + job.keys_at + kv_head * SIZE, job.key_bias ? job.key_bias + kv_head * SIZE : nullptr,
                job.key_norm, job.key_epsilon);
        UNROLL for (int i = 0; i < SINGLES; i++)
            head[i] = lane + 32 * i >= SIZE ? 0.0f : is_storable(head[i]) ? scratch[lane + 32 * i] : __int_as_float(0x7fc00000);
        put<false>(block, copy, slot, head);
    }

    INLINE void store_value(u8 *block, u8 *copy, int slot, int row, int kv_head) const {
        float head[SINGLES];
        prepare_value(head, row, kv_head);
        UNROLL for (int i = 0; i < SINGLES; i++) head[i] = is_storable(head[i]) ? head[i] : 0.0f;
        put<true>(block, copy, slot, head);
    }

    template <bool VALUE> INLINE void put(u8 *block, u8 *copy, int slot, const float (&head)[SINGLES]) const {
        float inverse = 0.0f;
        if constexpr (BYTES == 1) {
            // Magnitudes order as their bits do, and among bits NaN is the largest.
            int bits = 0;
            UNROLL for (int i = 0; i < SINGLES; i++) bits = max(bits, __float_as_int(head[i]) & 0x7fffffff);
            UNROLL for (int half = 16; half > 0; half /= 2) bits = max(bits, __shfl_xor_sync(WHOLE_WARP, bits, half));
            const float peak = __int_as_float(bits);
            inverse = peak < 1e-30f ? 0.0f : 127.0f / peak;
            if (lane == 0) scales_of(block)[VALUE * KV_BLOCK + slot] = peak / 127.0f;
            if (lane == 0 && copy) scales_of(copy)[VALUE * KV_BLOCK + slot] = peak / 127.0f;
        }
        UNROLL for (int i = 0; i < SINGLES; i++) {
            const int channel = lane + 32 * i, index = VALUE ? value_index(slot, channel) : key_index(slot, channel);
            if (channel >= SIZE) break;
            const Element element = BYTES == 2 ? to_finite_f16(head[i]) : __float_as_uint(head[i] * inverse + ROUNDER);
            ((Element *)block)[index] = element;
            if (copy) ((Element *)copy)[index] = element;
        }
    }

    // Eight channels of one key.
    static INLINE void read_key(float (&out)[8], const u8 *block, int index) {
        if constexpr (BYTES == 2) {
            const uint4 stored = ((const uint4 *)block)[index];
            UNROLL for (int i = 0; i < 8; i++) out[i] = float_of<F16>(stored, i);
        } else {
            const uint2 stored = ((const uint2 *)block)[index];
            UNROLL for (int i = 0; i < 8; i++) out[i] = whole_of(i < 4 ? stored.x : stored.y, i % 4);
        }
    }

    static INLINE float2 read_values(const u8 *block, int pair) {
        const u8 *values = block + KV_BLOCK * SIZE * BYTES;
        if (BYTES == 2) return {from_f16(((const u32 *)values)[pair]), from_f16(((const u32 *)values)[pair] >> 16)};
        return {whole_of(((const u16 *)values)[pair], 0), whole_of(((const u16 *)values)[pair], 1)};
    }

    // One signed byte of `four`. Floats from 2^23 on count in ones, so this needs no conversion.
    static INLINE float whole_of(u32 four, int byte) {
        return __uint_as_float(__byte_perm(four ^ 0x80808080, __float_as_uint(0x1p23f), 0x7440 + byte)) - (0x1p23f + 128);
    }

    struct Partial {
        float2 values[PAIRS];
        float peak, total;
    };

    // The last query sees furthest. One that sees none of the block's keys gets NaN.
    // `weights` is 64 * Q floats of shared memory.
    template <int Q> INLINE void attend(Partial (&out)[Q], const u8 *block, const float *queries,
                                        const Visible (&visible)[Q], float *weights) const {
        float scores[Q][2] = {};
#pragma unroll 4
        for (int line = 0; line < SIZE / 8; line++) {
            float keys[2][8];
            UNROLL for (int half = 0; half < 2; half++) read_key(keys[half], block, line * KV_BLOCK + 32 * half + lane);
            UNROLL for (int q = 0; q < Q; q++)
                UNROLL for (int i = 0; i < 8; i += 4) {
                    float4 x = *(const float4 *)(queries + q * SIZE + 8 * line + i);
                    UNROLL for (int half = 0; half < 2; half++) {
                        float &score = scores[q][half];
                        score = fmaf(keys[half][i + 1], x.y, fmaf(keys[half][i], x.x, score));
                        score = fmaf(keys[half][i + 3], x.w, fmaf(keys[half][i + 2], x.z, score));
                    }
                }
        }
        UNROLL for (int q = 0; q < Q; q++) {
            float (&own)[2] = scores[q];
            UNROLL for (int half = 0; half < 2; half++) {
                if (BYTES == 1) own[half] *= scales_of(block)[32 * half + lane];
                if (!visible[q].has(32 * half + lane)) own[half] = minus_infinity();
            }
            float peak = fmaxf(own[0], own[1]);
            UNROLL for (int half = 16; half > 0; half /= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, half));
            UNROLL for (int half = 0; half < 2; half++) own[half] = exp_below_ceiling(own[half] - peak);
            out[q] = {{}, peak, fold_warp(own[0] + own[1])};
        }
        struct __align__(Q % 4 ? 4 : 16) Weights {
            float of[Q];
        } *by_key = (Weights *)weights;
        UNROLL for (int half = 0; half < 2; half++) {
            Weights own;
            UNROLL for (int q = 0; q < Q; q++) own.of[q] = BYTES == 1 ? scores[q][half] * scales_of(block)[KV_BLOCK + 32 * half + lane] : scores[q][half];
            by_key[32 * half + lane] = own;
        }
        __syncwarp();
        const int seen = min(visible[Q - 1].to, KV_BLOCK);
#pragma unroll 8
        for (int key = 0; key < seen; key++) {
            Weights weight = by_key[key];
            UNROLL for (int i = 0; i < PAIRS; i++) {
                const float2 pair = read_values(block, key * (SIZE / 2) + min(lane + 32 * i, SIZE / 2 - 1));
                UNROLL for (int q = 0; q < Q; q++) {
                    float2 &sum = out[q].values[i];
                    sum = {fmaf(pair.x, weight.of[q], sum.x), fmaf(pair.y, weight.of[q], sum.y)};
                }
            }
        }
        __syncwarp();
    }

    INLINE void store(float *to, const Partial &partial) const {
        UNROLL for (int i = 0; i < PAIRS; i++)
            if (lane + 32 * i < SIZE / 2) ((float2 *)to)[lane + 32 * i] = partial.values[i];
        if (lane == 0) *(float2 *)(to + SIZE) = {partial.peak, partial.total};
    }
};

// Moves the peak and the total past one more block, and gives the factors of the old sums and of the block's.
struct Merge {
    float kept, added;

    INLINE Merge(float &peak, float &total, float block_peak, float block_total) {
        float higher = peak < block_peak ? block_peak : peak;
        kept = exp_below_ceiling(peak - higher), added = exp_below_ceiling(block_peak - higher), peak = higher;
        (*this)(total, block_total);
    }
    INLINE void operator()(float &sum, float block_sum) const { sum = fmaf(block_sum, added, sum * kept); }
};

// For parts of one row. The grid is (visible block, KV head, part), and the last block's threads also store the new position.
// Shared memory has the block, the queries, a head of scratch, and 64 weights for each warp.
template <int SIZE, int BYTES> INLINE void attend_token(const Attend &job) {
    using H = Heads<SIZE, BYTES>;
    let_next_start();
    const H heads{job};
    const Part part = job.parts[blockIdx.z];
    const int block = first_seen(job, part.position) / KV_BLOCK + blockIdx.x, kv_head = blockIdx.y, row = blockIdx.z;
    const int slot = part.position - block * KV_BLOCK;
    if (slot < 0) return;
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, group = job.heads / job.kv_heads;
    float *queries = (float *)(shared_bytes + H::BLOCK_BYTES), *scratch = queries + group * SIZE;
    u8 *stored = heads.block_of(part, block, kv_head);
    // A cache that is only read gets this position from a kernel that may still be running.
    if (!job.keys_at) await_previous();
    start_copies(shared_bytes, stored, H::BLOCK_BYTES);
    if (job.query_norm && 32 * threadIdx.x < SIZE) prefetch(job.query_norm + 32 * threadIdx.x);
    if (job.key_norm && 32 * threadIdx.x < SIZE) prefetch(job.key_norm + 32 * threadIdx.x);
    finish_copies();
    await_previous();
    for (int task = warp; task < group + (job.keys_at && slot < KV_BLOCK ? 2 : 0); task += warps) {
        if (task < group)
            heads.prepare_query(queries + task * SIZE, row, kv_head * group + task);
        else if (task == group)
            heads.store_key(stored, shared_bytes, slot, row, kv_head, scratch);
        else
            heads.store_value(stored, shared_bytes, slot, row, kv_head);
    }
    __syncthreads();
    for (int query = warp; query < group; query += warps) {
        typename H::Partial partial[1];
        const Visible visible[1] = {{job, part.position, block}};
        heads.attend(partial, shared_bytes, queries + query * SIZE, visible, scratch + SIZE + warp * KV_BLOCK);
        heads.store(heads.partial_of(row, kv_head * group + query, blockIdx.x), partial[0]);
    }
}

// The grid is (4 rows, KV head, part), with a warp for each row.
template <int SIZE, int BYTES> INLINE void store_prompt(const Attend &job) {
    let_next_start();
    __shared__ float scratch[4][SIZE];
    const Heads<SIZE, BYTES> heads{job};
    const Part part = job.parts[blockIdx.z];
    const int warp = threadIdx.x / 32, token = 4 * blockIdx.x + warp, position = part.position + token;
    await_previous();
    if (token >= part.rows) return;
    u8 *block = heads.block_of(part, position / KV_BLOCK, blockIdx.y);
    heads.store_key(block, nullptr, position % KV_BLOCK, part.first_row + token, blockIdx.y, scratch[warp]);
    heads.store_value(block, nullptr, position % KV_BLOCK, part.first_row + token, blockIdx.y);
}

// Query i of a part and KV head is token i / group and head i % group, and each of 4 warps has Q queries. The grid is
// (tile of queries and KV head, 1, part), the longest tiles first. Shared memory has a block, queries and weights.
template <int SIZE, int BYTES, int Q> INLINE void attend_prompt(const Attend &job) {
    using H = Heads<SIZE, BYTES>;
    let_next_start();
    const H heads{job};
    const Part part = job.parts[blockIdx.z];
    const int group = job.heads / job.kv_heads, count = part.rows * group, warp = threadIdx.x / 32;
    const int kv_head = blockIdx.x % job.kv_heads, tile = (gridDim.x - 1 - blockIdx.x) / job.kv_heads * 4 * Q;
    await_previous();
    if (tile >= count) return;
    float *queries = (float *)(shared_bytes + H::BLOCK_BYTES) + warp * Q * (SIZE + KV_BLOCK);
    auto query_of = [&](int q) { return min(tile + warp * Q + q, count - 1); };
    typename H::Partial totals[Q];
    int positions[Q];
    UNROLL for (int q = 0; q < Q; q++) {
        totals[q] = {{}, minus_infinity(), 0.0f};
        if (job.sinks) totals[q].peak = job.sinks[kv_head * group + query_of(q) % group], totals[q].total = 1.0f;
        positions[q] = part.position + query_of(q) / group;
    }
    const int last_block = (part.position + min(tile + 4 * Q - 1, count - 1) / group) / KV_BLOCK;
    const int first_block = first_seen(job, part.position + tile / group) / KV_BLOCK;
    start_copies(shared_bytes, heads.block_of(part, first_block, kv_head), H::BLOCK_BYTES);
    for (int q = 0; q < Q; q++)
        heads.prepare_query(queries + q * SIZE, part.first_row + query_of(q) / group,
                            kv_head * group + query_of(q) % group);

    for (int block = first_block; block <= last_block; block++) {
        finish_copies();
        Visible visible[Q];
        UNROLL for (int q = 0; q < Q; q++) visible[q] = {job, positions[q], block};
        if (visible[Q - 1].to > 0 && visible[0].from < KV_BLOCK) {
            typename H::Partial partials[Q];
            heads.attend(partials, shared_bytes, queries, visible, queries + Q * SIZE);
            UNROLL for (int q = 0; q < Q; q++) {
                if (!visible[q].has_any()) continue;
                Merge merge(totals[q].peak, totals[q].total, partials[q].peak, partials[q].total);
                UNROLL for (int i = 0; i < H::PAIRS; i++) {
                    merge(totals[q].values[i].x, partials[q].values[i].x);
                    merge(totals[q].values[i].y, partials[q].values[i].y);
                }
            }
        }
        __syncthreads();
        if (block < last_block) start_copies(shared_bytes, heads.block_of(part, block + 1, kv_head), H::BLOCK_BYTES);
    }
    UNROLL for (int q = 0; q < Q; q++) {
        int query = tile + warp * Q + q;
        if (query < count)
            heads.store(heads.partial_of(part.first_row + query / group, kv_head * group + query % group, 0),
                        totals[q]);
    }
}

// Merges each head's slots, and makes the output matrix's input. Grid x is the row, and a thread has 4 channels.
template <int SIZE> INLINE void merge_heads(const Attend &job) {
    let_next_start();
    const Heads<SIZE, 2> heads{job};
    const int row = blockIdx.x, at = 4 * (blockIdx.y * blockDim.x + threadIdx.x), head = at / SIZE, channel = at % SIZE;
    const int position = job.slots ? job.parts[row].position : 0;
    const int slots = position / KV_BLOCK - first_seen(job, position) / KV_BLOCK + 1;
    await_previous();
    if (head >= job.heads) return;
    const int gate_at = (2 * head + 1) * SIZE + channel;
    float4 gates = job.gated ? *(const float4 *)(heads.row_of(row) + gate_at) : float4{};
    float sums[4] = {}, peak = minus_infinity(), total = 0.0f;
    // A prompt's one slot has taken the sink in already.
    if (job.sinks && job.slots) peak = job.sinks[head], total = 1.0f;
    // Several slots are read before the first is needed.
    constexpr int AHEAD = 8;
    for (int first = 0; first < slots; first += AHEAD) {
        float4 values[AHEAD];
        float2 weights[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i >= slots) break;
            const float *partial = heads.partial_of(row, head, first + i);
            values[i] = *(const float4 *)(partial + channel), weights[i] = *(const float2 *)(partial + SIZE);
        }
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i >= slots) break;
            Merge merge(peak, total, weights[i].x, weights[i].y);
            merge(sums[0], values[i].x), merge(sums[1], values[i].y), merge(sums[2], values[i].z),
                merge(sums[3], values[i].w);
        }
    }
    const float gate[4] = {gates.x, gates.y, gates.z, gates.w}, inverse = 1.0f / total;
    UNROLL for (int i = 0; i < 4; i++) {
        sums[i] *= inverse;
        if (job.gated) sums[i] *= times_sigmoid(1.0f, job.query_bias ? gate[i] + job.query_bias[gate_at + i] : gate[i]);
    }
    store_input(job.out, row, at, {sums[0], sums[1], sums[2], sums[3]});
}
