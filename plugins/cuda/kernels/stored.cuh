// Copies a sublayer's state between the device's form and the host's stored form, which csrc/widelane_sublayers.h gives.
// These kernels do not let the next one start early, since that one may fetch the state before it waits.

struct Convert {
    u8 *pieces[MOST_PIECES];  // The sublayer's part of each page, or of the recurrent state.
    u8 *stored;               // The same pieces, one after another.
    int to_stored;
    int positions;  // Counted from the first page's start. Later ones hold anything, and are stored as zeros.
    int heads, value_heads;
};

template <class T> INLINE void convert(const Convert &job, T &own, T &stored, bool is_held = true) {
    if (job.to_stored)
        stored = is_held ? own : T{};
    else if (is_held)
        own = stored;
}

// The grid is (page, KV head).
template <int SIZE, int BYTES> INLINE void convert_cache(const Convert &job) {
    using H = Heads<SIZE, BYTES>;
    using Element = typename H::Element;
    constexpr int PADDED = (SIZE + 31) / 32 * 32, ELEMENTS = KV_BLOCK * (SIZE + PADDED);
    await_previous();
    u8 *own = job.pieces[blockIdx.x] + blockIdx.y * H::BLOCK_BYTES;
    u8 *stored = job.stored + (u64)(blockIdx.x * job.heads + blockIdx.y) * (ELEMENTS * BYTES + H::SCALE_BYTES);
    const int held = job.positions - blockIdx.x * KV_BLOCK;
    for (int index = threadIdx.x; index < ELEMENTS; index += blockDim.x) {
        const int value = index - KV_BLOCK * SIZE;
        const int slot = value < 0 ? index / (32 * SIZE) * 32 + index % 32 : value / 32 % KV_BLOCK;
        const int channel = value < 0 ? index / 32 % SIZE : value / (32 * KV_BLOCK) * 32 + value % 32;
        const int at = value < 0 ? H::key_index(slot, channel) : H::value_index(slot, min(channel, SIZE - 1));
        convert(job, ((Element *)own)[at], ((Element *)stored)[index], slot < held && channel < SIZE);
    }
    for (int index = threadIdx.x; index < H::SCALE_BYTES / 4; index += blockDim.x)
        convert(job, H::scales_of(own)[index], ((float *)(stored + ELEMENTS * BYTES))[index], index % KV_BLOCK < held);
}

// Grid x shares out the floats of one piece.
template <int SIZE, int TAPS> INLINE void convert_recurrent(const Convert &job) {
    constexpr int EARLIER = TAPS - 1;
    await_previous();
    const int history = job.heads * EARLIER * SIZE, count = history + job.value_heads * SIZE * SIZE;
    for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        int at;
        if (index < history) {
            at = (index / SIZE % EARLIER * job.heads + index / (EARLIER * SIZE)) * SIZE + index % SIZE;
        } else {
            const int within = (index - history) % (16 * SIZE), row = within / 16, column = within % 16;
            at = index - within + (row / 16 * 64 + 4 * column + row % 4) * 4 + row % 16 / 4;
        }
        convert(job, ((float *)job.pieces[0])[at], ((float *)job.stored)[index]);
    }
}
