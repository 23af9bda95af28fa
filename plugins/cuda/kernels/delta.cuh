// Gated DeltaNet: the convolution, the delta rule token by token, and the norm and gate of its output.
//
// A layer's state is the last TAPS - 1 inputs, as [tap][channel], and then each value head's matrix, in the order in
// which the threads of delta_rule hold it.

struct Recur {
    const Part *parts;
    const float *rows;  // Each is the channels, the gates, alpha and beta, padded to `stride`.
    const float *taps, *decay_rates, *decay_biases, *norm;
    float *channels;   // After the convolution.
    float4 *controls;  // For each row and value head: the decay, the strength, and padding.
    float *mixed;
    u64 state_offset;  // Of this layer, in floats.
    Input out;
    int key_heads, value_heads, stride;
    float epsilon;
};

// Tokens that a warp convolves, and that the rule fetches at once. TAPS - 1 may not be more, so that only a part's
// first warp needs the history, and can replace it.
constexpr int DELTA_CHUNK = 8;

// The grid is (chunk, head, part), and a thread block is one warp.
template <int SIZE, int TAPS> INLINE void convolve(const Recur &job) {
    constexpr int SINGLES = (SIZE + 31) / 32, EARLIER = TAPS - 1;
    let_next_start();
    const Part part = job.parts[blockIdx.z];
    const int head = blockIdx.y, lane = threadIdx.x, start = blockIdx.x * DELTA_CHUNK;
    const int channels = (2 * job.key_heads + job.value_heads) * SIZE, value_head = head - 2 * job.key_heads;
    const int tokens = min(DELTA_CHUNK, part.rows - start);
    if (tokens <= 0) return;
    float *history = part.recurrent + job.state_offset + head * SIZE;
    const float *rows = job.rows + (u64)part.first_row * job.stride;
    auto channel = [&](int i) { return min(lane + 32 * i, SIZE - 1); };
    auto input = [&](int token, int i) { return rows[(u64)token * job.stride + head * SIZE + channel(i)]; };

    float taps[TAPS][SINGLES], window[EARLIER + DELTA_CHUNK][SINGLES];
    UNROLL for (int i = 0; i < SINGLES; i++)
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            taps[tap][i] = job.taps[(head * TAPS + tap) * SIZE + channel(i)];
            if (tap < EARLIER && start == 0) window[tap][i] = history[tap * channels + channel(i)];
        }
    const float rate = job.decay_rates[max(value_head, 0)], bias = job.decay_biases[max(value_head, 0)];
    await_previous();
    const bool controls = value_head >= 0 && lane < tokens;
    const float *alpha = rows + (u64)(start + lane) * job.stride + channels + job.value_heads * SIZE + value_head;
    const float2 raw = controls ? float2{alpha[0], alpha[job.value_heads]} : float2{};
    UNROLL for (int at = 0; at < EARLIER + DELTA_CHUNK; at++)
        UNROLL for (int i = 0; i < SINGLES; i++)
            if (start + at >= EARLIER && at < EARLIER + tokens) window[at][i] = input(start + at - EARLIER, i);

    UNROLL for (int token = 0; token < DELTA_CHUNK; token++) {
        if (token >= tokens) break;
        float values[SINGLES], squares = 0.0f;
        UNROLL for (int i = 0; i < SINGLES; i++) {
            float sum = window[token][i] * taps[0][i];
            UNROLL for (int tap = 1; tap < TAPS; tap++) sum = fmaf(window[token + tap][i], taps[tap][i], sum);
            values[i] = lane + 32 * i < SIZE ? times_sigmoid(sum, sum) : 0.0f;
            squares = fmaf(values[i], values[i], squares);
        }
        float *out = job.channels + (u64)(part.first_row + start + token) * channels + head * SIZE;
        float factor = value_head < 0 ? 1.0f / sqrtf(fold_warp(squares) + job.epsilon) : 1.0f;
        UNROLL for (int i = 0; i < SINGLES; i++) {
            // Each 16 values of a query or key are transposed, so that a thread of the rule reads 4 of its own at once.
            int at = lane + 32 * i, transposed = at / 16 * 16 + at % 4 * 4 + at % 16 / 4;
            if (at < SIZE) out[value_head < 0 ? transposed : at] = values[i] * factor;
        }
    }
    if (controls) {
        float decay = exponential(rate * softplus(raw.x + bias));
        job.controls[(part.first_row + start + lane) * job.value_heads + value_head] = {decay,
                                                                                        times_sigmoid(1.0f, raw.y)};
    }
    if (start > 0) return;
    UNROLL for (int tap = 0; tap < EARLIER; tap++)
        UNROLL for (int i = 0; i < SINGLES; i++) {
            float kept = part.rows > DELTA_CHUNK ? input(part.rows - EARLIER + tap, i) : 0.0f;
            UNROLL for (int count = 1; count <= DELTA_CHUNK; count++)
                if (count == part.rows) kept = window[count + tap][i];
            if (lane + 32 * i < SIZE) history[tap * channels + lane + 32 * i] = kept;
        }
}

INLINE float fold_quarters(float sum) {
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 2);
    return sum + __shfl_xor_sync(WHOLE_WARP, sum, 1);
}

// The grid is (16 columns, value head, part). Of 64 threads, each keeps every fourth row of one column in registers,
// which is one of the four partial sums.
template <int SIZE, int TAPS> INLINE void delta_rule(const Recur &job) {
    struct Token {
        float4 query[SIZE / 4], key[SIZE / 4], values[4], control;
    };
    __shared__ Token stages[2][DELTA_CHUNK];
    let_next_start();
    const Part part = job.parts[blockIdx.z];
    const int head = blockIdx.y, quarter = threadIdx.x % 4, column = threadIdx.x / 4;
    const int channels = (2 * job.key_heads + job.value_heads) * SIZE, first_value = head * SIZE + 16 * blockIdx.x;
    float4 *state =
        (float4 *)(part.recurrent + job.state_offset + (TAPS - 1) * channels + first_value * SIZE) + threadIdx.x;
    float4 memory[SIZE / 16];
    UNROLL for (int i = 0; i < SIZE / 16; i++) memory[i] = state[64 * i];
    await_previous();

    // The thread's own 16 bytes of a query, a key, the values and the control.
    const u32 shared = settled_shared_address(stages) + 16 * threadIdx.x;
    const float *own = job.channels + (u64)part.first_row * channels + 4 * threadIdx.x;
    const float *queries = own + head % job.key_heads * SIZE, *keys = queries + job.key_heads * SIZE;
    const float *values = own + 2 * job.key_heads * SIZE + first_value;
    const float4 *controls = job.controls + part.first_row * job.value_heads + head;
    auto fetch = [&](int start) {
        UNROLL for (int i = 0; i < DELTA_CHUNK; i++) {
            const u32 to = shared + (start % (2 * DELTA_CHUNK) + i) * sizeof(Token), token = start + i;
            if (token >= part.rows) break;
            if (threadIdx.x < SIZE / 4)
                start_copy(to, queries + token * channels), start_copy(to + 4 * SIZE, keys + token * channels);
            if (threadIdx.x < 5)
                start_copy(to + 8 * SIZE,
                           threadIdx.x < 4 ? values + token * channels : &controls[token * job.value_heads].x);
        }
    };
    const float shrink = 1.0f / sqrtf((float)SIZE);
    fetch(0);
    for (int start = 0; start < part.rows; start += DELTA_CHUNK) {
        finish_copies();
        fetch(start + DELTA_CHUNK);
#pragma unroll 2
        for (int token = start; token < min(start + DELTA_CHUNK, part.rows); token++) {
            const Token &in = stages[start / DELTA_CHUNK % 2][token - start];
            const float decay = in.control.x, strength = in.control.y;
            float sum = 0.0f;
            UNROLL for (int i = 0; i < SIZE / 16; i++) {
                float4 k = in.key[4 * i + quarter], m = memory[i];
                sum = fmaf(k.w, m.w, fmaf(k.z, m.z, fmaf(k.y, m.y, fmaf(k.x, m.x, sum))));
            }
            const float delta = strength * (((const float *)in.values)[column] - decay * fold_quarters(sum));
            sum = 0.0f;
            UNROLL for (int i = 0; i < SIZE / 16; i++) {
                float4 k = in.key[4 * i + quarter], q = in.query[4 * i + quarter], &m = memory[i];
                m = {fmaf(k.x, delta, decay * m.x), fmaf(k.y, delta, decay * m.y), fmaf(k.z, delta, decay * m.z),
                     fmaf(k.w, delta, decay * m.w)};
                sum = fmaf(q.w, m.w, fmaf(q.z, m.z, fmaf(q.y, m.y, fmaf(q.x, m.x, sum))));
            }
            sum = fold_quarters(sum) * shrink;
            if (quarter == 0) job.mixed[(u64)(part.first_row + token) * job.out.width + first_value + column] = sum;
        }
    }
    UNROLL for (int i = 0; i < SIZE / 16; i++) state[64 * i] = memory[i];
}

// The grid is (row, two heads), since two heads are whole blocks of 32. Each of 128 threads has up to 4 values.
template <int SIZE> INLINE void gate_heads(const Recur &job) {
    __shared__ float factors[2];
    let_next_start();
    const int row = blockIdx.x, warp = threadIdx.x / 32, start = 2 * SIZE * blockIdx.y, at = start + 4 * threadIdx.x;
    const bool active = 4 * threadIdx.x < 2 * SIZE && at < job.out.width;
    const float *mixed = job.mixed + (u64)row * job.out.width;
    const float *gates = job.rows + (u64)row * job.stride + (2 * job.key_heads + job.value_heads) * SIZE;
    const float4 weights = *(const float4 *)(job.norm + at % SIZE);
    await_previous();
    float4 values = {}, gate = {};
    if (active) values = *(const float4 *)(mixed + at), gate = *(const float4 *)(gates + at);
    if (warp < 2 && start + warp * SIZE < job.out.width) {
        float squares = 0.0f;
        UNROLL for (int i = 0; i < SIZE; i += 32) {
            float value = i + threadIdx.x % 32 < SIZE ? mixed[start + warp * SIZE + i + threadIdx.x % 32] : 0.0f;
            squares = fmaf(value, value, squares);
        }
        float factor = norm_factor(squares, SIZE, job.epsilon);
        if (threadIdx.x % 32 == 0) factors[warp] = factor;
    }
    __syncthreads();
    if (active)
        store_input(job.out, row, at, gated(normalized(values, factors[4 * threadIdx.x / SIZE], weights), gate, false));
}
