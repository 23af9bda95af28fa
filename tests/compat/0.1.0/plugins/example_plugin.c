/* A whole plugin in plain C. It takes an lm head of type Q8_0, F16 or F32, and gives the bits that the host would.
 * Its "device" is the calling thread, so it is slower than the host: it is here to be read, copied and tested.
 *
 *     cc -O2 -ffp-contract=off -shared -fPIC csrc/example_plugin.c -o libwidelane_example.so -lm
 *     widelane run --plugin-dir . --offload example --offload-head device ...
 *
 * Without -ffp-contract=off the compiler may fuse operations that the host does not.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "widelane_plugin.h"

enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q8_0 = 8 };
enum { BLOCK = 32, GROUP = 256, Q8_0_BLOCK_BYTES = 34 };

struct wl_device {
    wl_matrix matrix; /* Its data stays valid until close, so it is not copied. */
    float epsilon;
    float *norm, *input, *scales; /* One allocation, which the codes end. */
    int8_t *codes;
    uint64_t calls[2], bytes_sent;
};

static wl_status refuse(wl_text *text, wl_status status, const char *reason) {
    snprintf(text->bytes, sizeof text->bytes, "%s", reason);
    return status;
}

static float read_f16(const uint8_t *at) {
    int exponent = at[1] >> 2 & 31, fraction = (at[1] & 3) << 8 | at[0];
    float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? ldexpf((float)(fraction + 1024), exponent - 25)
                                     : ldexpf((float)fraction, -24);
    return at[1] >> 7 ? -magnitude : magnitude;
}

/* The squares go into 32 partial sums, which are folded by halving. */
static void normalize(wl_device *device, const float *row) {
    uint32_t width = device->matrix.depth;
    float sums[32] = {0};
    for (uint32_t i = 0; i < width; i++) sums[i % 32] = fmaf(row[i], row[i], sums[i % 32]);
    for (int half = 16; half > 0; half /= 2)
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    float factor = 1.0f / sqrtf(sums[0] / (float)width + device->epsilon);
    for (uint32_t i = 0; i < width; i++) device->input[i] = row[i] * factor * device->norm[i];
}

static void quantize(wl_device *device) {
    const float rounder = 12582912.0f; /* Adding 1.5 x 2^23 leaves the nearest integer in the low bits. */
    for (uint32_t block = 0; block < device->matrix.depth / BLOCK; block++) {
        const float *values = device->input + block * BLOCK;
        float peak = 0;
        for (int i = 0; i < BLOCK; i++)
            if (fabsf(values[i]) > peak || isnan(values[i])) peak = fabsf(values[i]);
        float inverse = peak < 1e-30f ? 0 : 127.0f / peak;
        device->scales[block] = peak < 1e-30f ? 0 : peak / 127.0f;
        for (int i = 0; i < BLOCK; i++) {
            float rounded = fmaf(values[i], inverse, rounder);
            uint32_t bits;
            memcpy(&bits, &rounded, sizeof bits);
            device->codes[block * BLOCK + i] = (int8_t)bits;
        }
    }
}

/* One chain of fused multiply-adds over values start..end of a row. */
static float group_sum(const wl_device *device, const uint8_t *row, uint32_t start, uint32_t end) {
    float sum = 0;
    if (device->matrix.type == TYPE_Q8_0) {
        for (uint32_t block = start / BLOCK; block < end / BLOCK; block++) {
            const uint8_t *stored = row + block * Q8_0_BLOCK_BYTES;
            int32_t products = 0;
            for (int i = 0; i < BLOCK; i++) products += (int8_t)stored[2 + i] * device->codes[block * BLOCK + i];
            sum = fmaf((float)products * read_f16(stored), device->scales[block], sum);
        }
        return sum;
    }
    for (uint32_t i = start; i < end; i++) {
        float weight;
        if (device->matrix.type == TYPE_F16)
            weight = read_f16(row + 2 * i);
        else
            memcpy(&weight, row + 4 * i, sizeof weight);
        sum = fmaf(weight, device->input[i], sum);
    }
    return sum;
}

static wl_status forward(wl_device *device, const wl_pass *pass, wl_text *error) {
    const wl_matrix *matrix = &device->matrix;
    if (pass->run != WL_NO_RUN || !device->norm) return refuse(error, WL_FAILED, "it holds only a head");
    for (size_t token = 0; token < pass->rows; token++) {
        normalize(device, pass->residual + token * matrix->depth);
        quantize(device);
        for (size_t row = 0; row < matrix->rows; row++) {
            const uint8_t *weights = (const uint8_t *)matrix->data + row * (matrix->bytes / matrix->rows);
            float total = 0;
            for (uint32_t start = 0; start < matrix->depth; start += GROUP)
                total +=
                    group_sum(device, weights, start, start + GROUP < matrix->depth ? start + GROUP : matrix->depth);
            pass->logits[token * matrix->rows + row] = total;
        }
    }
    device->calls[pass->rows == 1 ? WL_DECODE : WL_PREFILL]++;
    return WL_OK;
}

static wl_status open_device(const wl_options *options, wl_device **device, wl_device_info *info, wl_text *error) {
    if (options->device) return refuse(error, WL_UNAVAILABLE, "it has one device; leave out --offload-device");
    *device = calloc(1, sizeof **device);
    if (!*device) return refuse(error, WL_FAILED, "out of memory");
    strcpy(info->name.bytes, "example");
    strcpy(info->description.bytes, "plain C on one CPU thread");
    info->free_bytes = UINT64_MAX;
    info->exact = 1;
    return WL_OK;
}

static void unload_head(wl_device *device) {
    free(device->norm);
    device->norm = NULL;
}

static void close_device(wl_device *device) {
    unload_head(device);
    free(device);
}

static size_t buffer_bytes(size_t width) { return (2 * width + width / BLOCK) * sizeof(float) + width; }

static wl_status check_head(wl_device *device, const wl_head *head, wl_cost *cost, wl_text *reason) {
    (void)device;
    uint32_t type = head->matrix.type;
    if (type != TYPE_Q8_0 && type != TYPE_F16 && type != TYPE_F32)
        return refuse(reason, WL_DECLINED, "it takes only Q8_0, F16 and F32");
    cost->fixed_bytes = buffer_bytes(head->matrix.depth);
    return WL_OK;
}

static wl_status load_head(wl_device *device, const wl_head *head, wl_text *error) {
    size_t width = head->matrix.depth;
    device->norm = malloc(buffer_bytes(width));
    if (!device->norm) return refuse(error, WL_NO_MEMORY, "out of memory");
    device->input = device->norm + width;
    device->scales = device->input + width;
    device->codes = (int8_t *)(device->scales + width / BLOCK);
    memcpy(device->norm, head->norm.weights, width * sizeof(float));
    device->epsilon = head->norm.epsilon;
    device->matrix = head->matrix;
    device->bytes_sent += width * sizeof(float);
    return WL_OK;
}

static void take_usage(wl_device *device, uint32_t matrix_id, uint32_t phase, wl_usage *usage) {
    if (matrix_id != device->matrix.id) return;
    strcpy(usage->kernel.bytes, device->matrix.type == TYPE_Q8_0 ? "q8_0_plain_c" : "float_plain_c");
    usage->calls = device->calls[phase];
    device->calls[phase] = 0;
}

static uint64_t weight_bytes_sent(wl_device *device) { return device->bytes_sent; }

/* It declines every layer, so the host never calls the three functions after this one. */
static wl_status check_layer(wl_device *device, const wl_layer *layer, wl_cost *cost, wl_text *reason) {
    (void)device, (void)layer, (void)cost;
    return refuse(reason, WL_DECLINED, "it takes only the head");
}

static wl_status load_layers(wl_device *device, const wl_layer *layers, uint32_t count, uint32_t context,
                             wl_text *error) {
    (void)device, (void)layers, (void)count, (void)context;
    return refuse(error, WL_FAILED, "it takes only the head");
}

static wl_status new_state(wl_device *device, const wl_state *source, wl_state **state, wl_text *error) {
    (void)device, (void)source, (void)state;
    return refuse(error, WL_FAILED, "a head has no state");
}

static void free_state(wl_device *device, wl_state *state) { (void)device, (void)state; }

const wl_plugin *widelane_plugin(void) {
    static const wl_plugin table = {
        .size = sizeof table,
        .abi_version = WL_ABI_VERSION,
        .exact = 1,
        .open = open_device,
        .close = close_device,
        .check_layer = check_layer,
        .check_head = check_head,
        .load_layers = load_layers,
        .load_head = load_head,
        .unload_head = unload_head,
        .new_state = new_state,
        .free_state = free_state,
        .forward = forward,
        .take_usage = take_usage,
        .weight_bytes_sent = weight_bytes_sent,
    };
    return &table;
}
