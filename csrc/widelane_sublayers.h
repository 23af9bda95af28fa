/* Version 2 of the interface between widelane and a plugin. It describes a model by sublayer, so a device can take
 * experts, windows and Gemma's layers, share a mixture with the host, and read a long prompt through weights that it
 * has no room to keep. The rules at the top of widelane_plugin.h hold here too, and the host still loads version 1.
 *
 * widelane_plugin returns a pointer to a wl_plugin_2, cast to its declared type. The host calls, in this order: open;
 * check_sublayer and check_head; load_sublayer for each that it places, in rising order, and load_head; finish_load;
 * then forward and the state functions; and close. Before finish_load, it may run the head alone and unload it.
 * crates/plugin/src/sublayers.rs is the same interface in Rust.
 */
#ifndef WIDELANE_SUBLAYERS_H
#define WIDELANE_SUBLAYERS_H

#include "widelane_plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

#define WL_ABI_VERSION_2 2

/* From open: the machine has no driver for such a device at all. --offload auto then says nothing. */
#define WL_NO_DRIVER 5

/* The host keeps a matrix as panels of 32 rows, an expert's after another's, in a layout that crates/kernels gives.
 * The layout may change with a release, and this number then does. A plugin need not read panels: wl_matrix.data is
 * always the file's bytes. */
#define WL_PANEL_LAYOUT 2

typedef struct wl_options_2 {
    wl_options common;
    uint64_t memory_limit; /* The most of the device's memory to use, the runtime's own included; 0 for no limit. */
    uint32_t panel_layout; /* The host's WL_PANEL_LAYOUT. */
} wl_options_2;

typedef struct wl_device_info_2 {
    wl_device_info common;
    /* The measured rate from the host's memory. With 0, the host offers only WL_RESIDENT sublayers. */
    uint64_t link_bytes_per_second;
} wl_device_info_2;

#define WL_OWN_CACHE 0xffffffffu

/* As wl_attention, whose matrices have no rows where the sublayer lacks them. */
typedef struct wl_attention_2 {
    wl_attention common;
    /* WL_OWN_CACHE; or, with no key and no value, the earlier sublayer of the same pass whose cache is read. */
    uint32_t cache_of;
    /* With a key but no value, a value starts as the key's product. Either then gets value_bias, and unless this is 0,
     * a norm by head with this epsilon and no weights. */
    float value_epsilon;
} wl_attention_2;

/* down(activation(gate(x)) * up(x)). */
typedef struct wl_ffn {
    wl_matrix gate, up, down;
    uint32_t activation; /* WL_SILU or WL_GELU. */
} wl_ffn;

/* Each row takes the `used` experts with the best router scores, weighted as docs/arithmetic.md says. The output is
 * routed_output_norm(their sum) + sigmoid(shared_gate(x)) * shared_output_norm(shared(x)). */
typedef struct wl_experts {
    wl_matrix router;
    wl_ffn routed;                                /* The first expert. */
    uint64_t gate_stride, up_stride, down_stride; /* From one expert's data to the next one's. */
    const float *scales;                          /* A factor on each expert's weight, or NULL. */
    const wl_ffn *shared;                         /* Or NULL. */
    const wl_matrix *shared_gate;                 /* Of one row; or NULL, for a weight of 1. */
    /* Where these two have weights, the router and the routed experts take them in place of the sublayer's norm. */
    wl_norm router_norm, routed_input_norm;
    wl_norm routed_output_norm, shared_output_norm;
    uint32_t count, used;
} wl_experts;

/* projection(gelu(gate(x)) * input), where the input is gate.rows values of the row's wl_pass_2.layer_inputs. */
typedef struct wl_layer_input {
    wl_matrix gate, projection;
    uint32_t first, row_length; /* Where the input starts within that row, and how long the row is. */
} wl_layer_input;

/* Activations that a wl_ffn has only within a wl_extended. Its gate may then have no rows, and the FFN is
 * down(activation(up(x))). docs/arithmetic.md gives the order of the operations, here and below. */
#define WL_CLAMPED 2      /* gpt-oss's: g * sigmoid(1.702 g) with g at most 7, times up(x) held within 7 and raised by 1. */
#define WL_SQUARED_RELU 3

/* What is done to one matrix's finished products: they are multiplied by a scale, and then a bias is added. */
typedef struct wl_finish {
    const float *scales; /* One for each expert of the matrix; or NULL. */
    const float *bias;   /* For each expert, its rows rounded up to a multiple of 32; or NULL. */
    uint32_t matrix_id;
} wl_finish;

/* A rule for wl_experts that first turns every score into a share. */
typedef struct wl_routing {
    const float *preferences;     /* Added to each expert's share to rank it; or NULL. */
    uint32_t sigmoid;             /* Whether shares are sigmoids, rather than a softmax. */
    uint32_t normalised;          /* Whether the chosen shares are divided by their sum. */
    uint32_t groups, groups_used; /* Experts are chosen only in the best groups of neighbours. There are at most 64. */
    float scale;
} wl_routing;

/* A body of another kind, with more to it than its own structure can say. */
typedef struct wl_extended {
    const void *body;
    const wl_finish *finishes;
    const float *sinks;        /* For attention, a score for each head that no value goes with; or NULL. */
    const wl_routing *routing; /* For experts; or NULL for the softmax of the best scores. */
    /* For experts, two matrices or NULL. The first one's product is the routed experts' input, and the second multiplies
     * their sum. run_experts then takes and gives rows of that narrower width. */
    const wl_matrix *narrowing;
    uint32_t kind, finish_count;
} wl_extended;

#define WL_BODY_ATTENTION 0   /* wl_attention_2 */
#define WL_BODY_DELTA 1       /* wl_delta */
#define WL_BODY_FFN 2         /* wl_ffn */
#define WL_BODY_EXPERTS 3     /* wl_experts */
#define WL_BODY_LAYER_INPUT 4 /* wl_layer_input */
#define WL_BODY_EXTENDED 5    /* wl_extended */

/* x = fma(output_norm(body(norm(x))), output_scale, x) * residual_scale. */
typedef struct wl_sublayer {
    const void *body;
    uint32_t kind;  /* WL_BODY_*. Later hosts may have more, so a plugin declines one that it does not know. */
    uint32_t index; /* Among all the model's sublayers. */
    wl_norm norm, output_norm;
    float output_scale, residual_scale;
} wl_sublayer;

typedef struct wl_cost_2 {
    wl_cost common;        /* Without the routed experts. */
    uint64_t expert_bytes; /* All the routed experts. */
} wl_cost_2;

#define WL_RESIDENT 0 /* The device keeps the weights and the state. */
/* The same, but the host keeps the routed experts. The device may cache them, stream them, or have the host run them. */
#define WL_SHARED 1
/* The host keeps the weights and the state, and runs the sublayer itself but in long passes. The host plans for twice
 * the largest visitor's fixed_bytes, and for one visitor's token_bytes. */
#define WL_VISITOR 2

typedef struct wl_lodging {
    /* For the matrix with id first_id + i, its panels; NULL for routed experts that the host has no room to pack. */
    const void *const *panels;
    /* The panels that the host keeps lie in this range of whole pages, and are valid until close. It may be empty. */
    const void *kept;
    uint64_t kept_bytes;
    uint32_t first_id;
    uint32_t place; /* WL_RESIDENT, WL_SHARED or WL_VISITOR. */
} wl_lodging;

/* A sublayer's state for one sequence, in the host's memory and in the form in which prompts are stored.
 *
 * For attention, piece i has the 64 positions from 64 * (first + i) on, one KV head after another. A head's are its keys
 * as [2][head_size][32 positions], then its values as [head_size / 32, rounded up][64 positions][32], and with WL_KV_Q8
 * the keys' and the values' 64 float scales. Unused places hold finite values. For a delta sublayer, the one piece is
 * floats: the last inputs as [head][taps - 1][head_size], then each value head's matrix as [head_size / 16][row][16]. */
typedef struct wl_pieces {
    uint8_t *const *starts;
    uint32_t first, count;
} wl_pieces;

#define WL_NOT_ON_HOST 0xffffffffu

/* Lets the plugin have the host run experts. It is called on the thread of the call that it was given to. */
typedef struct wl_host {
    void *context;
    /* picks has `used` entries for each of the rows of residual: an expert, or WL_NOT_ON_HOST. For each expert, the host
     * writes its output, neither weighted nor summed, to the row of outputs that has the pick's index. */
    wl_status (*run_experts)(void *context, uint32_t sublayer, const float *residual, uint32_t rows,
                             const uint32_t *picks, float *outputs);
} wl_host;

/* A sequence with a window never goes back to where it would see a block of 64 before the first that the start of its
 * last pass saw, so a plugin may let such blocks go. */
typedef struct wl_pass_2 {
    wl_pass common;            /* Its run is 0, or WL_NO_RUN for the head alone. */
    const float *layer_inputs; /* For wl_layer_input, a row for each row of the pass; or NULL. */
    /* For sublayer first + s and part p, entry s * part_count + p is a visitor's state. It holds all that the part's rows
     * see, and the plugin writes only to the pieces that they fall in. NULL if there is no visitor. */
    const wl_pieces *visits;
    wl_host host;
    uint32_t first, count; /* The sublayers to run, which have all been loaded. */
} wl_pass_2;

/* Counts since the load. A pick is one token's use of one expert. */
typedef struct wl_traffic {
    uint64_t held_picks, streamed_picks, host_picks; /* By where they ran. */
    uint64_t bytes_streamed;                         /* Weights that were sent for one pass, or into the cache. */
    uint64_t held_experts, experts;                  /* What the device has now, of the loaded sublayers' experts. */
    uint64_t peak_bytes;                             /* The most of the device's memory that was in use. */
} wl_traffic;

/* The functions that version 1 has by the same name do the same. No function may be NULL. */
typedef struct wl_plugin_2 {
    uint32_t size;        /* sizeof(wl_plugin_2) */
    uint32_t abi_version; /* WL_ABI_VERSION_2 */
    uint32_t exact;

    wl_status (*open)(const wl_options_2 *options, wl_device **device, wl_device_info_2 *info, wl_text *error);
    void (*close)(wl_device *device);

    wl_status (*check_sublayer)(wl_device *device, const wl_sublayer *sublayer, wl_cost_2 *cost, wl_text *reason);
    wl_status (*check_head)(wl_device *device, const wl_head *head, wl_cost *cost, wl_text *reason);

    wl_status (*load_sublayer)(wl_device *device, const wl_sublayer *sublayer, const wl_lodging *lodging,
                               wl_text *error);
    wl_status (*load_head)(wl_device *device, const wl_head *head, const void *panels, wl_text *error);
    void (*unload_head)(wl_device *device);
    /* Nothing more will be loaded, so the rest of the memory may become a cache, if it gives way to states. No sequence
     * will be longer than context. The host may be asked to run experts, in order to time it. */
    wl_status (*finish_load)(wl_device *device, uint32_t context, const wl_host *host, wl_text *error);

    wl_status (*new_state)(wl_device *device, const wl_state *source, wl_state **state, wl_text *error);
    void (*free_state)(wl_device *device, wl_state *state);
    /* Copies one sublayer's part of a state that has this many tokens to the host. Positions past them become zeros.
     * The pieces may leave out the first blocks. */
    wl_status (*export_state)(wl_device *device, const wl_state *state, uint32_t sublayer, uint32_t tokens,
                              const wl_pieces *pieces, wl_text *error);
    /* The reverse, into a new state. It is called for each sublayer that has state on the device. */
    wl_status (*import_state)(wl_device *device, wl_state *state, uint32_t sublayer, uint32_t tokens,
                              const wl_pieces *pieces, wl_text *error);

    wl_status (*forward)(wl_device *device, const wl_pass_2 *pass, wl_text *error);

    void (*take_usage)(wl_device *device, uint32_t matrix_id, uint32_t phase, wl_usage *usage);
    /* What is streamed or cached after finish_load counts in wl_traffic, and not here. */
    uint64_t (*weight_bytes_sent)(wl_device *device);
    void (*traffic)(wl_device *device, wl_traffic *traffic);
} wl_plugin_2;

#ifdef __cplusplus
}
#endif

#endif
