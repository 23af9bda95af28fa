// Kernels that make a product's input from rows of floats. Grid x is the row.

struct Normalize {
    const float *rows;
    const int *picks;  // The row to take for each row of `out`; null for all of them.
    const float *weights;
    Input out;
    float epsilon;
    int padding;
};

// Shared memory holds the row.
INLINE void normalize(const Normalize &job) {
    let_next_start();
    const int width = job.out.width, first = 4 * threadIdx.x, step = 4 * blockDim.x;
    const float *row = job.rows + (u64)(job.picks ? job.picks[blockIdx.x] : blockIdx.x) * width;
    float *values = (float *)shared_bytes;
    __shared__ float factor;
    float4 weights = first < width ? *(const float4 *)(job.weights + first) : float4{};
    await_previous();
    start_copies(values, row, 4 * width);
    finish_copies();
    if (threadIdx.x < 32) {
        float squares = 0.0f;
#pragma unroll 16
        for (int at = threadIdx.x; at < width; at += 32) squares = fmaf(values[at], values[at], squares);
        float own = norm_factor(squares, width, job.epsilon);
        if (threadIdx.x == 0) factor = own;
    }
    __syncthreads();
    for (int at = first; at < width; at += step) {
        if (at != first) weights = *(const float4 *)(job.weights + at);
        store_input(job.out, blockIdx.x, at, normalized(*(float4 *)(values + at), factor, weights));
    }
}

struct Activate {
    const float *rows;  // Each is the gate's values, then up's.
    Input out;
};

INLINE void activate(const Activate &job) {
    let_next_start();
    await_previous();
    const int width = job.out.width, at = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const float *gates = job.rows + (u64)blockIdx.x * 2 * width + at;
    if (at < width)
        store_input(job.out, blockIdx.x, at, times_silu(*(const float4 *)(gates + width), *(const float4 *)gates));
}
