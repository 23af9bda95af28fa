/* The interface between widelane and a plugin that runs whole layers, or the lm head, on another device.
 *
 * A plugin is a shared library named libwidelane_NAME.so (.dylib; widelane_NAME.dll) that exports widelane_plugin.
 * The host calls, in this order: open; check_layer and check_head; load_layers for each run of consecutive layers,
 * and load_head; then forward and the state functions; and close, after it has freed every state.
 *
 * Calls on one device never overlap, but may come from different threads. A pointer that the host passes is valid
 * only during the call, except wl_matrix.data, which is valid until close. No exception, panic or longjmp may leave
 * a call. Text is UTF-8 and ends with a zero byte. crates/plugin/src/abi.rs is the same interface in Rust.
 */
#ifndef WIDELANE_PLUGIN_H
#define WIDELANE_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes with any change of layout or meaning. The host also loads version 2, which is in widelane_sublayers.h. */
#define WL_ABI_VERSION 1

typedef int32_t wl_status;
#define WL_OK 0
#define WL_DECLINED 1    /* From a check: the host keeps this layer or head. */
#define WL_NO_MEMORY 2   /* From a load: the host closes the device, and tries again with fewer layers. */
#define WL_UNAVAILABLE 3 /* From open: the driver, the runtime or the device is missing. */
#define WL_FAILED 4

/* With any status but WL_OK, the plugin writes the cause and the remedy here. */
typedef struct wl_text {
    char bytes[512];
} wl_text;

typedef struct wl_device wl_device; /* A device with one model's weights. */
typedef struct wl_state wl_state;   /* One sequence's KV cache and recurrent state, for all loaded layers. */

#define WL_KV_F16 0
#define WL_KV_Q8 1

typedef struct wl_options {
    const char *device;    /* The user's --offload-device, or NULL. */
    const char *cache_dir; /* A folder for this plugin's compiled code, which may not exist yet; or NULL. */
    uint32_t width;        /* Values in a row of the residual. */
    uint32_t batch;        /* The most rows in a pass. */
    uint32_t kv_type;      /* WL_KV_*. An exact plugin declines attention if it cannot keep this type. */
} wl_options;

typedef struct wl_device_info {
    wl_text name;             /* Short, and true to what runs: "cuda:0". */
    wl_text description;      /* The product and its runtime. */
    uint64_t free_bytes;      /* What the host may plan to fill. */
    uint32_t exact;           /* 1 if every result has the bits of the host's scalar kernels. */
    uint32_t longest_context; /* Of loaded layers; 0 for no limit. */
} wl_device_info;

/* rows x depth weights, row after row, as a GGUF file stores them. */
typedef struct wl_matrix {
    const char *name;
    const void *data;
    uint64_t bytes;
    uint32_t id;   /* Unique within the model; see take_usage. */
    uint32_t type; /* ggml's number for the tensor type. */
    uint32_t rows;
    uint32_t depth; /* A multiple of 32. */
} wl_matrix;

/* x * (1 / sqrt(mean(x^2) + epsilon)) * weight. With NULL weights there is no norm. */
typedef struct wl_norm {
    const float *weights;
    float epsilon;
} wl_norm;

#define WL_PAIR_ADJACENT 0 /* Values 2i and 2i + 1 rotate together. */
#define WL_PAIR_HALVES 1   /* Values i and i + rotated / 2. */

/* Causal attention. Q and K each get their bias, their norm by head and their rotation; then Q is scaled. Query head
 * h reads KV head h / (heads / kv_heads). */
typedef struct wl_attention {
    wl_matrix query, key, value, output;
    const float *query_bias, *key_bias, *value_bias; /* One for each row of the matrix, or NULL. */
    wl_norm query_norm, key_norm;
    uint32_t heads, kv_heads, head_size;
    uint32_t window;  /* The positions that a query sees, its own included; 0 for all. */
    uint32_t rope;    /* An index into wl_pass.angles. */
    uint32_t rotated; /* How many of a head's first values rotate. */
    uint32_t pairing; /* WL_PAIR_*. */
    uint32_t gated;   /* 1 if head_size more rows follow each query head; their sigmoid multiplies its output. */
    float scale;
} wl_attention;

/* Gated DeltaNet. qkv gives key_heads queries, key_heads keys and value_heads values. Value head h uses key head
 * h % key_heads, with the decay exp(decay_rates[h] * softplus(alpha + decay_biases[h])) and the strength
 * sigmoid(beta). Each output head is normalised, and multiplied by silu(gate). */
typedef struct wl_delta {
    wl_matrix qkv, gate, alpha, beta, output;
    const float *convolution; /* By head, tap (oldest first) and channel. */
    const float *decay_rates, *decay_biases;
    wl_norm norm; /* Its epsilon is also the one under the root when queries and keys get unit length. */
    uint32_t key_heads, value_heads, head_size, taps;
} wl_delta;

#define WL_SILU 0
#define WL_GELU 1 /* The tanh form. */

/* x += mixer(mixer_norm(x)); then, with y = ffn_norm(x), x += down(activation(gate(y)) * up(y)).
 * The host keeps any layer that does more than this. */
typedef struct wl_layer {
    const wl_attention *attention; /* One of these two is NULL. */
    const wl_delta *delta;
    wl_norm mixer_norm, ffn_norm;
    wl_matrix gate, up, down;
    uint32_t index;      /* Within the model. */
    uint32_t activation; /* WL_SILU or WL_GELU. */
} wl_layer;

/* logits = matrix(norm(x)). The host applies any soft cap. */
typedef struct wl_head {
    wl_norm norm;
    wl_matrix matrix;
} wl_head;

/* What a layer or the head would take of free_bytes. */
typedef struct wl_cost {
    uint64_t fixed_bytes;   /* Weights, and one sequence's recurrent state. */
    uint64_t token_bytes;   /* For each position of one sequence. */
    uint64_t working_bytes; /* Scratch that layers share: only the largest counts. */
} wl_cost;

/* Consecutive rows of a pass that belong to one sequence. */
typedef struct wl_part {
    wl_state *state; /* No two parts of a pass have the same one. */
    /* The position of the first row. If the state holds more, the sequence was cut back, and the rest is to be
     * forgotten. The host never does that to a state with delta layers. */
    uint32_t position;
    uint32_t rows;   /* At least 1. */
    uint32_t wanted; /* How many of the last rows need a result. The others need only reach the state. */
} wl_part;

#define WL_NO_RUN 0xffffffffu

typedef struct wl_pass {
    const wl_part *parts; /* In the order of their rows. */
    /* rows x width. Without logits, the plugin replaces each wanted row, in place, by the last layer's output. */
    float *residual;
    /* For each rope, rows x rotated values: a row is each pair's cosine, then each pair's sine. A pair (x, y)
     * becomes (x cos - y sin, x sin + y cos). */
    const float *const *angles;
    float *logits; /* NULL; or the head follows the run, and writes a row here for each wanted row. */
    uint32_t part_count;
    uint32_t rows;
    /* Counts calls of load_layers from 0. With WL_NO_RUN only the head runs, on all rows, and there are no parts. */
    uint32_t run;
} wl_pass;

#define WL_PREFILL 0 /* A pass of several rows. */
#define WL_DECODE 1  /* A pass of one. */

typedef struct wl_usage {
    wl_text kernel; /* What last multiplied by the matrix in this phase. */
    wl_text note;   /* How the weights were converted, or anything else that a user should know; may be empty. */
    uint64_t calls; /* Products since this matrix and phase were last asked about. */
} wl_usage;

/* No function may be NULL. The host zeroes each structure that the plugin fills. */
typedef struct wl_plugin {
    uint32_t size;        /* sizeof(wl_plugin) */
    uint32_t abi_version; /* WL_ABI_VERSION */
    /* 1 if its devices can be exact. --offload auto opens no other plugin. */
    uint32_t exact;

    wl_status (*open)(const wl_options *options, wl_device **device, wl_device_info *info, wl_text *error);
    void (*close)(wl_device *device);

    /* These are quick, and read no weights. */
    wl_status (*check_layer)(wl_device *device, const wl_layer *layer, wl_cost *cost, wl_text *reason);
    wl_status (*check_head)(wl_device *device, const wl_head *head, wl_cost *cost, wl_text *reason);

    /* Takes consecutive layers that passed the check, as one run. No sequence will be longer than context. */
    wl_status (*load_layers)(wl_device *device, const wl_layer *layers, uint32_t count, uint32_t context,
                             wl_text *error);
    wl_status (*load_head)(wl_device *device, const wl_head *head, wl_text *error);
    /* Called when the host's own head proved faster. */
    void (*unload_head)(wl_device *device);

    /* An independent copy of source, or with NULL an empty state. Called only after all layers are loaded. */
    wl_status (*new_state)(wl_device *device, const wl_state *source, wl_state **state, wl_text *error);
    void (*free_state)(wl_device *device, wl_state *state);

    /* Returns when the results are in host memory. After a failure, the host only frees the pass's states. */
    wl_status (*forward)(wl_device *device, const wl_pass *pass, wl_text *error);

    void (*take_usage)(wl_device *device, uint32_t matrix_id, uint32_t phase, wl_usage *usage);
    /* The bytes of weights converted or sent since open. It must not grow after the loads. */
    uint64_t (*weight_bytes_sent)(wl_device *device);
} wl_plugin;

#ifdef _WIN32
__declspec(dllexport)
#endif
const wl_plugin *widelane_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
