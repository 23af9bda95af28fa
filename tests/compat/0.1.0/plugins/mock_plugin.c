/* The example plugin's head, with layers that pass their input through and check how the host calls them. That is what
 * a layer does when its output matrices are zero.
 *
 * The device's name holds settings, such as "free=2500 declines=1". A layer costs 1,000 bytes, and 1 for each token.
 *   free      the memory that it reports      holds     the layers that really fit
 *   declines  a layer that it does not take   fails_at  the position whose pass fails
 *   nan_at    the position that becomes NaN   delay     microseconds added to the head
 *   longest   its longest context             resends   1 to count weights as sent at each pass
 */
#define widelane_plugin example_plugin
#include "example_plugin.c"
#undef widelane_plugin

#include <assert.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION WL_ABI_VERSION
#endif
#ifndef EXACT
#define EXACT 1
#endif

enum { MOST_RUNS = 8 };

struct wl_state {
    uint32_t length[MOST_RUNS];
};

typedef struct mock {
    wl_device head;
    char settings[128];
    uint32_t width, runs, layers, context, states, recurrent;
    uint64_t passes[2];
} mock;

static long setting(const mock *self, const char *name, long usual) {
    const char *at = strstr(self->settings, name);
    return at ? atol(at + strlen(name) + 1) : usual;
}

static wl_status mock_open(const wl_options *options, wl_device **device, wl_device_info *info, wl_text *error) {
#ifdef ABSENT
    return refuse(error, WL_UNAVAILABLE, "no mock device is plugged in");
#endif
    mock *self = calloc(1, sizeof *self);
    snprintf(self->settings, sizeof self->settings, "%s", options->device ? options->device : "");
    self->width = options->width;
    strcpy(info->name.bytes, "mock:0");
    strcpy(info->description.bytes, "a mock");
    info->free_bytes = setting(self, "free", 1L << 30);
    info->longest_context = setting(self, "longest", 0);
    info->exact = EXACT;
    *device = &self->head;
    return WL_OK;
}

static void mock_close(wl_device *device) {
    assert(((mock *)device)->states == 0);
    close_device(device);
}

static wl_status mock_check(wl_device *device, const wl_layer *layer, wl_cost *cost, wl_text *reason) {
    assert(!layer->attention != !layer->delta && strstr(layer->down.name, "ffn_down"));
    if (layer->index == setting((mock *)device, "declines", -1))
        return refuse(reason, WL_DECLINED, "an unlucky number");
    *cost = (wl_cost){.fixed_bytes = 1000, .token_bytes = 1};
    return WL_OK;
}

static wl_status mock_load(wl_device *device, const wl_layer *layers, uint32_t count, uint32_t context,
                           wl_text *error) {
    mock *self = (mock *)device;
    for (uint32_t i = 0; i < count; i++) {
        assert(layers[i].index == layers[0].index + i && layers[i].down.rows == self->width);
        self->recurrent |= layers[i].delta != NULL;
        device->bytes_sent += layers[i].down.bytes;
    }
    self->runs++, self->layers += count, self->context = context;
    assert(self->runs <= MOST_RUNS);
    return self->layers > setting(self, "holds", 1000) ? refuse(error, WL_NO_MEMORY, "it is full") : WL_OK;
}

static wl_status mock_new_state(wl_device *device, const wl_state *source, wl_state **state, wl_text *error) {
    *state = calloc(1, sizeof **state);
    if (source) **state = *source;
    ((mock *)device)->states++;
    return WL_OK;
}

static void mock_free_state(wl_device *device, wl_state *state) {
    ((mock *)device)->states--;
    free(state);
}

static wl_status mock_forward(wl_device *device, const wl_pass *pass, wl_text *error) {
    mock *self = (mock *)device;
    wl_pass head = *pass;
    float *row = pass->residual;
    if (pass->run != WL_NO_RUN) head.run = WL_NO_RUN, head.rows = 0, self->passes[pass->rows == 1]++;
    device->bytes_sent += setting(self, "resends", 0);
    for (const wl_part *part = pass->parts; part < pass->parts + pass->part_count; part++) {
        uint32_t *length = &part->state->length[pass->run], end = part->position + part->rows;
        assert(part->position == *length || (part->position < *length && !self->recurrent));
        assert(end <= self->context);
        *length = end;
        for (uint32_t position = part->position; position < end; position++, row += self->width) {
            if (position == setting(self, "fails_at", -1)) return refuse(error, WL_FAILED, "it fell off the bus");
            int wanted = position >= end - part->wanted;
            if (!wanted || position == setting(self, "nan_at", -1)) row[0] = NAN;
            if (wanted && pass->logits)
                memmove(pass->residual + head.rows++ * self->width, row, self->width * sizeof *row);
        }
    }
    if (!pass->logits) return WL_OK;
    usleep(setting(self, "delay", 0));
    return forward(device, &head, error);
}

static void mock_usage(wl_device *device, uint32_t matrix_id, uint32_t phase, wl_usage *usage) {
    if (device->norm && matrix_id == device->matrix.id) return take_usage(device, matrix_id, phase, usage);
    strcpy(usage->kernel.bytes, "identity");
    strcpy(usage->note.bytes, "never read");
    usage->calls = ((mock *)device)->passes[phase];
}

const wl_plugin *widelane_plugin(void) {
    static wl_plugin table;
    table = (wl_plugin){sizeof table,   VERSION,         EXACT,        mock_open,  mock_close,
                        mock_check,     check_head,      mock_load,    load_head,  unload_head,
                        mock_new_state, mock_free_state, mock_forward, mock_usage, weight_bytes_sent};
#ifdef INCOMPLETE
    table.forward = NULL;
#endif
    return &table;
}
