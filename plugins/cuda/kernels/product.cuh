// What the matvec and the GEMM are told.

// One of the matrices that a launch multiplies by the same input.
struct Segment {
    const u8 *tiles;  // For experts, an offset from an expert's weights.
    float *out;
    const float *scales, *bias;  // As in wl_finish.
    int rows, type, first_block, padding;
};

// One token's use of one expert.
struct Pick {
    const u8 *weights;  // Null if the host runs it.
    float share;        // What its output is multiplied by.
    int slot;           // The row of its input and its output.
};

// Consecutive slots of one expert, at most as many as a GEMM's thread block takes.
struct Batch {
    const u8 *weights;
    int first, count;
};

struct Product {
    Segment segments[4];  // Unused ones have the largest first_block.
    Input input;
    Input hidden;  // Where a gated product goes.
    // For experts: a matvec's Pick or a GEMM's Batch, for each thread block along x.
    const void *routes;
    const int *experts;   // The number of each route's expert.
    int picks_for_input;  // How many of a matvec's picks read each row of the input.
    int routes_are_new;   // Whether they may still be being written when the kernel starts.
    int out_stride;
    int add;   // Whether to add to `out`.
    int activation;  // Of a gated product.
    int padding;
};

// The segment that a thread block works on; grid y counts blocks through all segments.
INLINE const Segment &own_segment(const Product &job) {
    int index = 0;
    UNROLL for (int next = 1; next < 4; next++) index += (int)blockIdx.y >= job.segments[next].first_block;
    return job.segments[index];
}

INLINE bool is_plain(const Segment &segment) { return !segment.scales && !segment.bias; }

// Gives one row's product its scale and its bias.
INLINE float finished(const Product &job, const Segment &segment, int row, float total) {
    const int expert = job.routes ? job.experts[blockIdx.x] : 0;
    if (segment.scales) total *= segment.scales[expert];
    return segment.bias ? total + segment.bias[expert * ((segment.rows + 31) / 32 * 32) + row] : total;
}

// Lets the next kernel start only once the routes are written, so that it can fetch its experts' weights early.
INLINE void start_product(const Product &job) {
    if (job.routes_are_new) await_previous();
    let_next_start();
}
