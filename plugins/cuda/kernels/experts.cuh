// Choosing each token's experts, and sorting their slots.

constexpr int MOST_USED = 32;

struct Route {
    const float *scores, *scales;
    // Each expert's weights, or null where the host runs it. With no table, all of them follow `first`.
    const u8 *const *table;
    const u8 *first;
    u64 expert_bytes;
    Pick *picks;
    int *experts_of_picks;  // For sort_picks, or null.
    // With a table, the host is told each pick's expert, and before that the row of a token that needs it.
    const float *residual;
    float *host_rows;
    volatile u32 *host_picks;
    // For a single row: bit k says that the kth of its misses is fetched into `room`, and not left to the host.
    const u8 *room;
    int *fetched_experts;
    u32 fetched_misses;
    int experts, used, width;
};

// Grid x is the row. Shared memory holds its scores.
INLINE void route(const Route &job) {
    let_next_start();
    __shared__ int chosen[MOST_USED];
    __shared__ float weights[MOST_USED];
    float *scores = (float *)shared_bytes;
    const u64 row = blockIdx.x;
    await_previous();
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) {
        const float score = job.scores[row * job.experts + expert];
        // A NaN is made to win, so that it reaches the logits and is reported.
        scores[expert] = score != score ? -minus_infinity() : score;
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) {
        const float own = scores[expert];
        int rank = 0;
#pragma unroll 16
        for (int other = 0; other < job.experts; other++) rank += other < expert ? scores[other] >= own : scores[other] > own;
        if (rank < job.used) chosen[rank] = expert;
    }
    __syncthreads();
    const bool picks = threadIdx.x < job.used;
    const int expert = chosen[picks ? threadIdx.x : 0];
    const u8 *own = job.table ? job.table[expert] : job.first + expert * job.expert_bytes;
    if (job.fetched_misses && threadIdx.x < 32) {
        auto first_bits = [](int count) { return (u32)((1ull << count) - 1); };
        const u32 misses = __ballot_sync(WHOLE_WARP, picks && !own);
        const int miss = __popc(misses & first_bits(threadIdx.x)), place = __popc(job.fetched_misses & first_bits(miss));
        if (picks && !own && job.fetched_misses >> miss & 1)
            own = job.room + place * job.expert_bytes, job.fetched_experts[place] = expert;
        const int taken = __popc(job.fetched_misses & first_bits(__popc(misses)));
        if (threadIdx.x >= taken && threadIdx.x < __popc(job.fetched_misses)) job.fetched_experts[threadIdx.x] = -1;
    }
    if (picks) weights[threadIdx.x] = exponential(scores[expert] - scores[chosen[0]]);
    const bool needs_host = __syncthreads_or(picks && !own);
    const int pick = row * job.used + threadIdx.x;
    if (picks) {
        float total = 0.0f;
        for (int rank = 0; rank < job.used; rank++) total += weights[rank];
        job.picks[pick] = {own, weights[threadIdx.x] / total * (job.scales ? job.scales[expert] : 1.0f), pick};
    }
    if (needs_host) {
        for (int at = 4 * threadIdx.x; at < job.width; at += 4 * blockDim.x)
            *(float4 *)(job.host_rows + row * job.width + at) = *(const float4 *)(job.residual + row * job.width + at);
        __threadfence_system();
        __syncthreads();
    }
    if (picks && job.table) job.host_picks[pick] = expert;
    if (picks && job.experts_of_picks) job.experts_of_picks[pick] = expert;
}

struct Sort {
    Pick *picks;
    const int *experts_of_picks;
    int *tokens_of_slots;  // -1 past the last slot.
    Batch *batches;        // Of no slots past the last batch.
    int experts, used, count, batch_slots, most_batches, padding;
};

// One thread block gives each expert's picks consecutive slots, in any order. Picks that the host runs get none.
// Shared memory has, for each expert, its weights, its count of slots, its first slot and its first batch.
INLINE void sort_picks(const Sort &job) {
    let_next_start();
    const u8 **weights = (const u8 **)shared_bytes;
    int *counts = (int *)(weights + job.experts), *starts = counts + job.experts, *first_batches = starts + job.experts;
    __shared__ int slots, batches;
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) counts[expert] = 0;
    await_previous();
    __syncthreads();
    for (int index = threadIdx.x; index < job.count; index += blockDim.x) {
        Pick &pick = job.picks[index];
        if (!pick.weights) continue;
        pick.slot = atomicAdd(&counts[job.experts_of_picks[index]], 1);
        if (pick.slot == 0) weights[job.experts_of_picks[index]] = pick.weights;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        int slot = 0, batch = 0;
        for (int expert = 0; expert < job.experts; expert++) {
            starts[expert] = slot, first_batches[expert] = batch;
            slot += counts[expert], batch += (counts[expert] + job.batch_slots - 1) / job.batch_slots;
        }
        slots = slot, batches = batch;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < job.count; index += blockDim.x) {
        Pick &pick = job.picks[index];
        if (pick.weights) job.tokens_of_slots[pick.slot += starts[job.experts_of_picks[index]]] = index / job.used;
        if (index >= slots) job.tokens_of_slots[index] = -1;
    }
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x)
        for (int done = 0, batch = first_batches[expert]; done < counts[expert]; done += job.batch_slots)
            job.batches[batch++] = {weights[expert], starts[expert] + done, min(job.batch_slots, counts[expert] - done)};
    for (int batch = batches + threadIdx.x; batch < job.most_batches; batch += blockDim.x) job.batches[batch] = {};
}
