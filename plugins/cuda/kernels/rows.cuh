// Kernels that work on whole rows of floats: before a product, and after a sublayer's last. Grid x is the row.

struct Norm {
    const float *weights;  // Null for no norm.
    float epsilon;
    int padding;
};

// What an RMS norm multiplies by, for a row that the whole thread block has written to shared memory.
INLINE float row_factor(const float *values, int width, float epsilon) {
    __shared__ float factor;
    __syncthreads();
    if (threadIdx.x < 32) {
        float squares = 0.0f;
#pragma unroll 16
        for (int at = threadIdx.x; at < width; at += 32) squares = fmaf(values[at], values[at], squares);
        float own = norm_factor(squares, width, epsilon);
        if (threadIdx.x == 0) factor = own;
    }
    __syncthreads();
    return factor;
}

struct Normalize {
    const float *rows;
    const int *picks;  // The row to take for each row of `out`, or -1 to leave that out; null for all of them.
    Norm norm;
    Input out;
};

// Shared memory holds the row.
INLINE void normalize(const Normalize &job) {
    let_next_start();
    const int width = job.out.width, first = 4 * threadIdx.x, step = 4 * blockDim.x;
    float *values = (float *)shared_bytes;
    auto weights_at = [&](int at) { return job.norm.weights && at < width ? *(const float4 *)(job.norm.weights + at) : float4{}; };
    float4 weights = weights_at(first);
    await_previous();
    const int row = job.picks ? job.picks[blockIdx.x] : blockIdx.x;
    if (row < 0) return;
    start_copies(values, job.rows + (u64)row * width, 4 * width);
    asm volatile("cp.async.wait_all;" ::: "memory");
    const float factor = row_factor(values, width, job.norm.epsilon);
    for (int at = first; at < width; at += step) {
        if (at != first) weights = weights_at(at);
        const float4 four = *(float4 *)(values + at);
        store_input(job.out, blockIdx.x, at, job.norm.weights ? normalized(four, factor, weights) : four);
    }
}

struct Activate {
    const float *gates, *values;  // With null values, the gates' activation is the result.
    Input out;
    int gate_stride, value_stride, activation, padding;
};

INLINE void activate(const Activate &job) {
    let_next_start();
    await_previous();
    const int at = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (at >= job.out.width) return;
    const float4 gates = *(const float4 *)(job.gates + (u64)blockIdx.x * job.gate_stride + at);
    if (!job.values) return store_input(job.out, blockIdx.x, at, activated(gates, job.activation));
    const float4 values = *(const float4 *)(job.values + (u64)blockIdx.x * job.value_stride + at);
    store_input(job.out, blockIdx.x, at, gated(values, gates, job.activation));
}

// A sublayer's output is the sum of each row's picks, if it has any, and then `branch`.
struct Combine {
    const Pick *picks;
    const float *outputs;       // By slot.
    const float *host_outputs;  // By pick, for those that the host ran.
    const float *branch;        // A dense body's or a shared expert's output, or null.
    const float *branch_gates;  // One for each row, whose sigmoid weighs the branch; or null.
    float *residual;            // Or null, for `next` to be made from the output alone.
    Norm picks_norm, branch_norm, output_norm;
    // Unless it has no rows, `next` is made from the new residual, which spares the next sublayer a launch.
    Norm next_norm;
    Input next;
    int used, width;
    float output_scale, residual_scale;
};

INLINE float4 fma4(float4 value, float factor, float4 sum) {
    return {fmaf(value.x, factor, sum.x), fmaf(value.y, factor, sum.y), fmaf(value.z, factor, sum.z), fmaf(value.w, factor, sum.w)};
}

// The host writes these between launches, so no cache may answer.
INLINE float4 read_anew(const float *at) {
    float4 four;
    asm volatile("ld.volatile.global.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "l"(at));
    return four;
}

// Shared memory holds two rows. Each thread works on the same values throughout, and only norms read the others'.
INLINE void combine(const Combine &job) {
    let_next_start();
    const int width = job.width;
    const u64 row = blockIdx.x;
    float *sums = (float *)shared_bytes, *branch = sums + width;
    auto each = [&](auto visit) { for (int at = 4 * threadIdx.x; at < width; at += 4 * blockDim.x) visit(at); };
    auto four = [](const float *values, int at) -> float4 & { return *(float4 *)(values + at); };
    auto apply = [&](const Norm &norm, float *values) {
        if (!norm.weights) return;
        const float factor = row_factor(values, width, norm.epsilon);
        each([&](int at) { four(values, at) = normalized(four(values, at), factor, four(norm.weights, at)); });
    };
    // Several picks are read before the first is needed.
    constexpr int AHEAD = 8;
    Pick picks[AHEAD];
    auto read_picks = [&](int first) {
        UNROLL for (int i = 0; i < AHEAD; i++) picks[i] = job.picks[row * job.used + min(first + i, job.used - 1)];
    };
    // The experts' first product let nothing start until the picks were written.
    if (job.used) read_picks(0);
    const bool makes_next = job.next.rows, weighs_next = makes_next && job.next_norm.weights;
    const int own = min(4 * (int)threadIdx.x, width - 4);
    const float4 own_weights = weighs_next ? four(job.next_norm.weights, own) : float4{};
    await_previous();
    const float4 own_residual = job.residual && own == 4 * threadIdx.x ? four(job.residual + row * width, own) : float4{};

    each([&](int at) {
        float4 sum = job.used ? float4{} : four(job.branch + row * width, at);
        for (int first = 0; first < job.used; first += AHEAD) {
            float4 outputs[AHEAD];
            if (job.used > AHEAD) read_picks(first);
            UNROLL for (int i = 0; i < AHEAD; i++)
                outputs[i] = read_anew((picks[i].weights ? job.outputs : job.host_outputs) + (u64)picks[i].slot * width + at);
            UNROLL for (int i = 0; i < AHEAD; i++)
                if (first + i < job.used) sum = fma4(outputs[i], picks[i].share, sum);
        }
        four(sums, at) = sum;
    });
    apply(job.picks_norm, sums);
    if (job.used && job.branch) {
        const float weight = job.branch_gates ? times_sigmoid(1.0f, job.branch_gates[row]) : 1.0f;
        each([&](int at) { four(branch, at) = four(job.branch + row * width, at); });
        apply(job.branch_norm, branch);
        each([&](int at) { four(sums, at) = fma4(four(branch, at), weight, four(sums, at)); });
    }
    apply(job.output_norm, sums);
    if (job.residual) each([&](int at) {
        const float4 before = at == own ? own_residual : four(job.residual + row * width, at);
        const float4 sum = fma4(four(sums, at), job.output_scale, before);
        const float scale = job.residual_scale;
        four(job.residual + row * width, at) = four(sums, at) = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
    });
    if (!makes_next) return;
    const float factor = row_factor(sums, width, job.next_norm.epsilon);
    each([&](int at) {
        float4 values = four(sums, at);
        if (weighs_next) values = normalized(values, factor, at == own ? own_weights : four(job.next_norm.weights, at));
        store_input(job.next, row, at, values);
    });
}
