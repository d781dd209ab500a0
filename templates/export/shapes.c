/* How a call's tensors broadcast, and the shapes that follow for its results. The twin of _graph/shapes.py. */
#include <inttypes.h>

#include "front.h"

/* A count too large for 64 bits is INT64_MAX. */
int64_t okl_count(int32_t rank, const int64_t *sizes) {
    int64_t count = 1;
    while (rank--)
        if (__builtin_mul_overflow(count, sizes[rank], &count)) count = INT64_MAX;
    return count;
}

/* The shape of one value that is read from an input. */
static okl_sizes view_of(const okl_call *call, int32_t input) {
    const okl_buffer *buffer = &call->variant->buffers[input];
    okl_sizes view = {call->inputs[input]->rank, {0}};
    memcpy(view.of, call->inputs[input]->sizes, view.rank * sizeof *view.of);
    if (buffer->per_row) view.of[view.rank++] = 1;
    else if (buffer->parts > 1) view.of[view.rank - 1] /= buffer->parts;
    return view;
}

static int broadcast(okl_sizes *merged, okl_sizes other) {
    if (merged->rank < other.rank) {
        okl_sizes shorter = *merged;
        *merged = other;
        other = shorter;
    }
    int64_t *sizes = merged->of + merged->rank - other.rank;
    for (int32_t axis = 0; axis < other.rank; axis++) {
        if (sizes[axis] == 1) sizes[axis] = other.of[axis];
        else if (other.of[axis] != 1 && other.of[axis] != sizes[axis]) return 0;
    }
    return 1;
}

static void say_input(okl_call *call, int32_t input, const char *between) {
    okl_say(call, "'%s'%s", call->variant->buffers[input].name, between);
    okl_say_sizes(call, call->inputs[input]->rank, call->inputs[input]->sizes);
}

static opkiln_status refuse_beside_others(okl_call *call, int32_t skipped) {
    for (int32_t n = 0, said = 0; n < call->variant->input_count; n++) {
        if (n == skipped) continue;
        if (said++) okl_say(call, ", ");
        say_input(call, n, " ");
    }
    return OKL_REFUSE(call, ".");
}

static int are_equal(okl_sizes first, okl_sizes second) {
    return first.rank == second.rank && !memcmp(first.of, second.of, first.rank * sizeof *first.of);
}

static opkiln_status check_exact_fit(okl_call *call, int32_t input) {
    const okl_buffer *buffer = &call->variant->buffers[input];
    okl_sizes view = view_of(call, input), rows = call->domain, own = view;
    if (rows.rank) rows.rank--;
    own.rank--;
    if (buffer->per_row && !are_equal(own, rows)) {
        say_input(call, input, " has shape ");
        okl_say(call, ", but needs one value per row: shape ");
        okl_say_sizes(call, rows.rank, rows.of);
        return OKL_REFUSE(call, ".");
    }
    if (buffer->written && !are_equal(view, call->domain)) {
        say_input(call, input, " is written in place, so it cannot be broadcast. Its shape is ");
        okl_say(call, ", beside ");
        return refuse_beside_others(call, input);
    }
    if (buffer->parts > 1 && view.of[view.rank - 1] != call->domain.of[rows.rank]) {
        say_input(call, input, " has shape ");
        okl_say(call, ", but its last axis must have length %" PRId64 ", beside ", call->domain.of[rows.rank] * buffer->parts);
        return refuse_beside_others(call, input);
    }
    return OPKILN_OK;
}

opkiln_status okl_broadcast_inputs(okl_call *call) {
    const okl_variant *variant = call->variant;
    call->domain.rank = 0;
    for (int32_t n = 0; n < variant->input_count; n++) {
        const opkiln_tensor *tensor = call->inputs[n];
        const int32_t parts = variant->buffers[n].parts;
        if (parts > 1 && (!tensor->rank || tensor->sizes[tensor->rank - 1] % parts)) {
            say_input(call, n, " has shape ");
            return OKL_REFUSE(call, ", but its last axis must be a multiple of %d.", (int)parts);
        }
        if (variant->buffers[n].per_row || broadcast(&call->domain, view_of(call, n))) continue;
        say_input(call, n, " has shape ");
        okl_say(call, ", which does not broadcast with ");
        refuse_beside_others(call, n);
        int32_t cuts = 0;
        for (const okl_buffer *each = variant->buffers; each < variant->buffers + variant->input_count; each++)
            if (each->parts > 1)
                okl_say(call, "%s '%s' into %d", cuts++ ? "," : " The op cuts the last axis of", each->name, (int)each->parts);
        return OKL_REFUSE(call, "%s", cuts ? "." : "");
    }
    for (int32_t n = 0; n < variant->input_count; n++)
        if (check_exact_fit(call, n)) return OPKILN_BAD_ARGUMENT;
    return OPKILN_OK;
}

okl_sizes okl_sizes_of(const okl_call *call, okl_shape shape) {
    okl_sizes merged = {0, {0}};
    for (int32_t n = 0; n < call->variant->input_count; n++) {
        if (!(shape.rows >> n & 1)) continue;
        okl_sizes view = view_of(call, n);
        if (view.rank && !(shape.columns >> n & 1)) view.of[view.rank - 1] = 1;
        broadcast(&merged, view);
    }
    return merged;
}

/* The contiguous tensor that holds a result, with no data yet. */
opkiln_tensor okl_made_tensor(const okl_call *call, const okl_buffer *buffer) {
    okl_sizes sizes = okl_sizes_of(call, buffer->shape);
    if (buffer->per_row && buffer->shape.rows && !buffer->shape.columns) {
        if (sizes.rank) sizes.rank--;
    } else if (buffer->parts > 1) {
        if (!sizes.rank) sizes.of[sizes.rank++] = 1;
        sizes.of[sizes.rank - 1] *= buffer->parts;
    }
    return opkiln_dense(0, buffer->dtype, sizes.rank, sizes.of);
}
