// Choosing each token's experts, and sorting their slots.

constexpr int MOST_USED = 32;
constexpr int MOST_GROUPS = 64;

// As wl_routing. With no groups, experts are ranked by score and weighed by the softmax of the chosen scores.
struct Rule {
    const float *preferences;
    int sigmoid, normalised, groups, groups_used;
    float scale;
    int padding;
};

struct Route {
    const float *scores, *scales;
    Rule rule;
    // Each expert's weights, or null where the host runs it. With no table, all of them follow `first`.
    const u8 *const *table;
    const u8 *first;
    u64 expert_bytes;
    Pick *picks;
    int *experts_of_picks;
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

// A NaN is made to win, so that it reaches the logits and is reported.
INLINE float rankable(float merit) { return merit != merit ? -minus_infinity() : merit; }

// The earlier one wins a tie.
INLINE int rank_of(const float *merits, int count, int index) {
    const float own = merits[index];
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < count; other++) rank += other < index ? merits[other] >= own : merits[other] > own;
    return rank;
}

// For a whole thread block: each expert's share, and the merit by which it is ranked.
INLINE void weigh(const Rule &rule, const float *scores, int experts, float *shares, float *merits) {
    __shared__ float group_merits[MOST_GROUPS];
    auto each = [&](auto visit) {
        for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) visit(expert);
        __syncthreads();
    };
    float best = minus_infinity(), total = 0.0f;
    if (rule.sigmoid) {
        each([&](int expert) { shares[expert] = times_sigmoid(1.0f, scores[expert]); });
    } else {
        for (int expert = 0; expert < experts; expert++) best = fmaxf(best, scores[expert]);
        each([&](int expert) { merits[expert] = exponential(scores[expert] - best); });
        for (int expert = 0; expert < experts; expert++) total += merits[expert];
        each([&](int expert) { shares[expert] = merits[expert] / total; });
    }
    each([&](int expert) { merits[expert] = rankable(shares[expert] + (rule.preferences ? rule.preferences[expert] : 0.0f)); });
    if (rule.groups_used == rule.groups) return;
    const int size = experts / rule.groups;
    if (threadIdx.x < rule.groups) {
        float first = minus_infinity(), second = first;
        for (int member = 0; member < size; member++) {
            const float merit = merits[threadIdx.x * size + member];
            second = fmaxf(second, fminf(first, merit)), first = fmaxf(first, merit);
        }
        group_merits[threadIdx.x] = rankable(rule.sigmoid && size > 1 ? first + second : first);
    }
    __syncthreads();
    each([&](int expert) {
        if (rank_of(group_merits, rule.groups, expert / size) >= rule.groups_used) merits[expert] = minus_infinity();
    });
}

// Grid x is the row. Shared memory holds its merits, and then its shares.
INLINE void route(const Route &job) {
    let_next_start();
    __shared__ int chosen[MOST_USED];
    __shared__ float weights[MOST_USED];
    float *merits = (float *)shared_bytes, *shares = merits + job.experts;
    const u64 row = blockIdx.x;
    const float *scores = job.scores + row * job.experts;
    await_previous();
    if (job.rule.groups) {
        weigh(job.rule, scores, job.experts, shares, merits);
    } else {
        for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) merits[expert] = rankable(scores[expert]);
        __syncthreads();
    }
    for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x)
        if (const int rank = rank_of(merits, job.experts, expert); rank < job.used) chosen[rank] = expert;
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
    if (picks) weights[threadIdx.x] = job.rule.groups ? shares[expert] : exponential(merits[expert] - merits[chosen[0]]);
    const bool needs_host = __syncthreads_or(picks && !own);
    const int pick = row * job.used + threadIdx.x;
    if (picks) {
        float total = 0.0f;
        for (int rank = 0; rank < job.used; rank++) total += weights[rank];
        // Sigmoids can all be zero.
        const float share = weights[threadIdx.x] / (job.rule.normalised && total != 0.0f ? total : 1.0f) * job.rule.scale;
        job.picks[pick] = {own, share * (job.scales ? job.scales[expert] : 1.0f), pick};
        job.experts_of_picks[pick] = expert;
    }
    if (needs_host) {
        for (int at = 4 * threadIdx.x; at < job.width; at += 4 * blockDim.x)
            *(float4 *)(job.host_rows + row * job.width + at) = *(const float4 *)(job.residual + row * job.width + at);
        __threadfence_system();
        __syncthreads();
    }
    if (picks && job.table) job.host_picks[pick] = expert;
}

struct Sort {
    Pick *picks;
    const int *experts_of_picks;
    int *tokens_of_slots;  // -1 past the last slot.
    Batch *batches;        // Of no slots past the last batch.
    int *experts_of_batches;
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
        for (int done = 0, batch = first_batches[expert]; done < counts[expert]; done += job.batch_slots) {
            job.experts_of_batches[batch] = expert;
            job.batches[batch++] = {weights[expert], starts[expert] + done, min(job.batch_slots, counts[expert] - done)};
        }
    for (int batch = batches + threadIdx.x; batch < job.most_batches; batch += blockDim.x) job.batches[batch] = {};
}
