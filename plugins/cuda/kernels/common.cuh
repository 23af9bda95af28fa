// What all kernels share. They repeat the float operations of crates/kernels one for one and in the same order, so
// they are compiled with --fmad=false, and each fused operation is an explicit fmaf.
//
// A kernel of a pass calls await_previous before it writes anything or reads what this pass has written. Most call
// let_next_start first, and fetch weights and old state in between, which overlaps with the kernels before them. One
// whose results the next kernel may fetch early calls it only after the wait, or not at all.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int GROUP = 256;
constexpr int KV_BLOCK = 64;
constexpr u32 WHOLE_WARP = 0xffffffff;
// Adding this to a small float leaves its nearest integer in the low bits.
constexpr float ROUNDER = 12582912.0f;

extern __shared__ __align__(16) u8 shared_bytes[];

// 256 values of one token, in 8 blocks. At 336 bytes, 8 tokens' codes fall in different banks of shared memory.
struct __align__(16) Group {
    int codes[64];
    float2 blocks[8];  // The scale, and the scale times the sum of the codes.
    int padding[4];
};

// The input of a product. Either form may be null.
struct Input {
    Group *groups;  // All rows' first group, then all their second.
    float *floats;
    int width, rows;
};

// One sequence's consecutive rows.
struct Part {
    u8 *const *pages;  // By block. A page holds 64 positions of every attention sublayer that has one window.
    float *recurrent;
    int first_row, rows, position, padding;
};

INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void prefetch(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

INLINE u32 shared_address(const void *at) { return (u32)__cvta_generic_to_shared(at); }

// For a whole warp. The shuffle keeps the assembler from working the address out again, slowly, at each use.
INLINE u32 settled_shared_address(const void *at) { return __shfl_sync(WHOLE_WARP, shared_address(at), 0); }

// Starts to copy 16 bytes to a shared address.
INLINE void start_copy(u32 to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same for a multiple of 16 bytes, shared among the threads of a one-dimensional block.
INLINE void start_copies(void *to, const void *from, int bytes) {
    const u32 start = settled_shared_address(to);
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) start_copy(start + at, (const u8 *)from + at);
}

// Waits for the whole thread block's copies.
INLINE void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

INLINE u16 to_finite_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;"
        : "=h"(bits)
        : "f"(value < -65504.0f  ? -65504.0f
              : value > 65504.0f ? 65504.0f
                                 : value));
    return bits;
}

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

INLINE float exp_below_ceiling(float x) {
    float rounded = fmaf(x, 1.44269504f, ROUNDER + 127.0f), n = rounded - (ROUNDER + 127.0f);
    float r = fmaf(n, -1.4286068e-6f, fmaf(n, -0.69314575f, x));
    float series = fmaf(fmaf(fmaf(1.0f / 720.0f, r, 1.0f / 120.0f), r, 1.0f / 24.0f), r, 1.0f / 6.0f);
    series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1.0f), r, 1.0f);
    return x < -64.0f ? 0.0f : series * __uint_as_float(__float_as_uint(rounded) << 23);
}

INLINE float exponential(float x) { return exp_below_ceiling(88.0f < x ? 88.0f : x); }

INLINE float times_sigmoid(float numerator, float x) { return numerator / (1.0f + exponential(0.0f - x)); }

INLINE float softplus(float x) {
    float small = exponential(-fabsf(x)), z = small / (2.0f + small), series = 0.0f;
    UNROLL for (int odd = 13; odd > 0; odd -= 2) series = series * (z * z) + 2.0f / (float)odd;
    return fmaxf(x, 0.0f) + z * series;
}

// As the plugin interface numbers them.
enum { SILU, GELU, CLAMPED, SQUARED_RELU };

INLINE float activated(float x, int activation) {
    if (activation == SQUARED_RELU) return x < 0.0f ? 0.0f : x * x;
    if (activation == CLAMPED) x = 7.0f < x ? 7.0f : x;
    const float slope = activation == GELU ? fmaf(x * x, 0.071354814f, 1.5957692f) : activation == CLAMPED ? 1.702f : 1.0f;
    return times_sigmoid(x, x * slope);
}

INLINE float gated(float value, float gate, int activation) {
    if (activation == CLAMPED) value = (value < -7.0f ? -7.0f : 7.0f < value ? 7.0f : value) + 1.0f;
    return value * activated(gate, activation);
}

INLINE float4 activated(float4 x, int activation) {
    return {activated(x.x, activation), activated(x.y, activation), activated(x.z, activation), activated(x.w, activation)};
}

INLINE float4 gated(float4 value, float4 gate, int activation) {
    return {gated(value.x, gate.x, activation), gated(value.y, gate.y, activation), gated(value.z, gate.z, activation),
            gated(value.w, gate.w, activation)};
}

// Adds the products of four pairs of signed bytes. NVRTC 12.0 to 12.2 cannot link the intrinsic for this.
INLINE int dot4(int first, int second, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first), "r"(second));
    return sum;
}

// Folds a warp's 32 partial sums by halving.
INLINE float fold_warp(float sum) {
    UNROLL for (int half = 16; half > 0; half /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, half);
    return sum;
}

// What an RMS norm multiplies by, from each lane's partial sum of squares.
INLINE float norm_factor(float squares, int count, float epsilon) {
    return 1.0f / sqrtf(fold_warp(squares) / (float)count + epsilon);
}

INLINE float4 normalized(float4 value, float factor, float4 weight) {
    return {value.x * factor * weight.x, value.y * factor * weight.y, value.z * factor * weight.z,
            value.w * factor * weight.w};
}

// Stores values at..at + 4 of a row in the input's forms. The 8 lanes that hold a block of 32 call this together.
INLINE void store_input(const Input &input, int row, int at, float4 values) {
    if (input.floats) *(float4 *)(input.floats + (u64)row * input.width + at) = values;
    if (!input.groups) return;
    u32 lanes = 0xffu << (threadIdx.x & 24);
    float each[4] = {values.x, values.y, values.z, values.w};
    // Magnitudes order as their bits do, and among bits NaN is the largest.
    int bits = 0;
    UNROLL for (int i = 0; i < 4; i++) bits = max(bits, __float_as_int(each[i]) & 0x7fffffff);
    UNROLL for (int half = 4; half > 0; half /= 2) bits = max(bits, __shfl_xor_sync(lanes, bits, half));
    float peak = __int_as_float(bits);
    float scale = peak < 1e-30f ? 0.0f : peak / 127.0f, inverse = peak < 1e-30f ? 0.0f : 127.0f / peak;
    u32 codes = 0;
    UNROLL for (int i = 0; i < 4; i++) codes |= (__float_as_uint(fmaf(each[i], inverse, ROUNDER)) & 255) << 8 * i;
    int total = dot4((int)codes, 0x01010101, 0);
    UNROLL for (int half = 4; half > 0; half /= 2) total += __shfl_xor_sync(lanes, total, half);

    Group &group = input.groups[(u64)(at / GROUP) * input.rows + row];
    int block = at % GROUP / 32;
    group.codes[at % GROUP / 4] = codes;
    if (at % 32 == 0) group.blocks[block] = {scale, scale * (float)total};
    // The weights past a row's end are zeros, so the codes there do not matter, but the scales must be finite.
    if (at + 4 == input.width)
        while (++block < 8) group.blocks[block] = {0.0f, 0.0f};
}
