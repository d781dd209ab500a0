/* Describes a call's memory to a kernel, as the layout that abi.h defines. The twin of _runtime/layout.py:
 * both order and merge axes alike, so that sums are cut alike and give the same bits. */
#include "front.h"

typedef struct {
    int64_t strides[OPKILN_MAX_RANK]; /* in bytes, for each axis of the domain */
    int64_t block, step;              /* from one block of a split axis to the next; from one element to the next */
} view;

static int32_t operands_of(const okl_buffer *buffer) { return buffer->paired ? 1 : buffer->parts; }

int64_t okl_layout_words(const okl_variant *variant) {
    int64_t words = 2 + OPKILN_MAX_RANK + variant->extent_count;
    for (int32_t n = 0; n < variant->buffer_count; n++)
        words += operands_of(&variant->buffers[n]) * (OKL_VIEW_WORDS + OPKILN_MAX_RANK);
    return words;
}

static view view_of(const okl_call *call, const okl_buffer *buffer, const opkiln_tensor *tensor, int32_t rank) {
    view made = {{0}, 0, 0};
    okl_sizes sizes = okl_sizes_of(call, buffer->shape);
    if (!sizes.rank && buffer->parts > 1) sizes.of[sizes.rank++] = 1;
    for (int32_t axis = 0; axis < sizes.rank; axis++) {
        /* A per-row tensor lacks the last axis, and the stride of a single element may be anything. */
        const int moves = axis < tensor->rank && tensor->sizes[axis] > 1;
        int64_t stride = moves ? tensor->strides[axis] * opkiln_element_size(tensor->dtype) : 0;
        if (axis == sizes.rank - 1) {
            made.step = stride;
            made.block = sizes.of[axis] * stride;
            if (buffer->paired) stride *= 2;
        }
        if (sizes.of[axis] > 1) made.strides[rank - sizes.rank + axis] = stride;
    }
    return made;
}

static int64_t magnitude(int64_t stride) { return stride < 0 ? -stride : stride; }

/* From the longest stride to the shortest, unless the guide is broadcast. */
static void sort_axes(int32_t *axes, int32_t count, const view *guide) {
    for (int32_t n = 0; n < count; n++)
        if (!guide->strides[axes[n]]) return;
    for (int32_t n = 1; n < count; n++) {
        const int32_t axis = axes[n];
        int32_t place = n;
        for (; place && magnitude(guide->strides[axes[place - 1]]) <= magnitude(guide->strides[axis]); place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
}

static int64_t extent_of(const okl_call *call, okl_extent extent) {
    if (extent.measure == OKL_GIVEN) return 1;
    const okl_sizes sizes = okl_sizes_of(call, extent.shape);
    return extent.measure == OKL_WIDTH && sizes.rank ? sizes.of[sizes.rank - 1] : okl_count(sizes.rank, sizes.of);
}

void okl_write_layout(const okl_call *call, const opkiln_tensor *const *tensors, int64_t *words) {
    const okl_variant *variant = call->variant;
    const okl_sizes domain = call->domain.rank ? call->domain : (okl_sizes){1, {1}};
    view views[variant->buffer_count];
    int keeps_last = variant->has_rows || variant->has_columns;
    for (int32_t n = 0; n < variant->buffer_count; n++) {
        views[n] = view_of(call, &variant->buffers[n], tensors[n], domain.rank);
        keeps_last |= variant->buffers[n].parts > 1;
    }
    int32_t axes[OPKILN_MAX_RANK], count = 0, runs = 0;
    for (int32_t axis = 0; axis < domain.rank - keeps_last; axis++)
        if (domain.of[axis] > 1) axes[count++] = axis;
    sort_axes(axes, count, &views[variant->guide]);

    /* Each run of axes that every view walks as one keeps its length, and its innermost axis. */
    int64_t lengths[OPKILN_MAX_RANK];
    for (int32_t n = 0; n < count; n++) {
        const int32_t axis = axes[n];
        int joins = runs > 0;
        for (const view *each = views; joins && each < views + variant->buffer_count; each++)
            joins = each->strides[axes[runs - 1]] == each->strides[axis] * domain.of[axis];
        if (!joins) lengths[runs++] = 1;
        lengths[runs - 1] *= domain.of[axis];
        axes[runs - 1] = axis;
    }
    int32_t column_axis = domain.rank - 1;
    int64_t width = domain.of[column_axis];
    if (!keeps_last && runs) column_axis = axes[--runs], width = lengths[runs];

    const int32_t rank = runs ? runs : 1;
    *words++ = width;
    *words++ = rank;
    for (int32_t run = 0; run < rank; run++) *words++ = runs ? lengths[run] : 1;
    for (int32_t n = 0; n < variant->extent_count; n++) *words++ = extent_of(call, variant->extents[n]);
    for (int32_t n = 0; n < variant->buffer_count; n++)
        for (int32_t part = 0; part < operands_of(&variant->buffers[n]); part++) {
            *words++ = part * views[n].block;
            *words++ = views[n].strides[column_axis];
            *words++ = views[n].step;
            for (int32_t sum_word = 0; sum_word < 3; sum_word++) *words++ = 0; /* only gradients have sums */
            for (int32_t run = 0; run < rank; run++) *words++ = runs ? views[n].strides[axes[run]] : 0;
        }
}
