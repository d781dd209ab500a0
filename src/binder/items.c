/* Turns tensors into a launch's items: allocates the outputs, and writes the layout and the words of abi.h. */
#define _DEFAULT_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "binder.h"

#define LARGE_OUTPUT (8 << 20)

static const int64_t zeros[2]; /* what the CPU reads for a tensor that a backward pass is not given */

/* Filling fresh memory is mostly page faults, and a huge page needs one where small ones need 512. */
static void prefer_huge_pages(const okl_tensor *tensor) {
#ifdef MADV_HUGEPAGE
    const int64_t bytes = tensor->rank ? tensor->sizes[0] * tensor->strides[0] : 0;
    if (bytes < LARGE_OUTPUT) return;
    const uintptr_t skipped = (uintptr_t)tensor->data % getpagesize();
    madvise(tensor->data - skipped, bytes + skipped, MADV_HUGEPAGE);
#endif
}

static bool allocate(batch *b, PyObject *maker, okl_tensor *tensor) {
    PyObject *sizes = tuple_of(tensor->rank, tensor->sizes, 0);
    PyObject *strides = sizes ? tuple_of(tensor->rank, tensor->strides, __builtin_ctz(tensor->element_size)) : 0;
    PyObject *last = PyTuple_Size(maker) > 1 ? field(maker, 1) : 0;
    PyObject *made = strides ? PyObject_CallFunctionObjArgs(field(maker, 0), sizes, strides, last, NULL) : 0;
    const bool is_made = made && !PyList_Append(b->outputs, made) && read_address(b, made, &tensor->data);
    Py_DecRef(sizes), Py_DecRef(strides), Py_DecRef(made);
    return is_made;
}

static bool make_dense(batch *b, const okl_domain *domain, const okl_buffer *buffer, okl_tensor *tensor) {
    int64_t *room = room_for(b, OKL_DENSE_WORDS(domain) * sizeof *room);
    if (room) *tensor = okl_dense_tensor(domain, buffer, room);
    return room;
}

static bool can_launch(const okl_descriptor *call, const okl_domain *domain) {
    const int64_t elements = okl_elements(domain, domain->all);
    return elements && elements < INT64_MAX / 256 && okl_columns_fit(call, domain);
}

bool add_item(batch *b, PyObject *kernel, const okl_domain *domain, okl_tensor *tensors, int32_t given,
              const int64_t *made, int32_t made_count, const okl_word *scalars, int32_t scalar_count) {
    const okl_descriptor *call = descriptor_field(kernel, KERNEL_DESCRIPTOR);
    const bool on_cpu = field(field(kernel, KERNEL_LAUNCHER), LAUNCHER_DEVICE) == Py_None;
    if (!can_launch(call, domain) || (!b->outputs && !(b->outputs = hold(b, PyList_New(0))))) return false;
    for (int32_t n = given; n < call->buffer_count; n++) {
        tensors[n] = (okl_tensor){0};
        if (!call->buffers[n].is_gradient && !make_dense(b, domain, &call->buffers[n], &tensors[n])) return false;
    }
    for (const int64_t *n = made; n < made + made_count; n++) {
        if (!tensors[*n].strides && !make_dense(b, domain, &call->buffers[*n], &tensors[*n])) return false;
        if (!allocate(b, field(field(kernel, KERNEL_MAKERS), *n), &tensors[*n])) return false;
        if (on_cpu) prefer_huge_pages(&tensors[*n]);
    }
    const int64_t word_count = 1 + call->buffer_count + scalar_count;
    item *added = room_for(b, sizeof *added + word_count * sizeof *added->words);
    int64_t *layout = added ? room_for(b, okl_most_layout_words(call, domain) * sizeof *layout) : 0;
    if (!layout) return false;
    const int64_t layout_words = okl_write_layout(call, domain, tensors, layout);
    /* A library plans once for neighbours that share a layout. */
    const bool repeats = layout_words == b->last_layout_words && !memcmp(layout, b->last->words->layout, layout_words * sizeof *layout);
    b->spare = (char *)(layout + (repeats ? 0 : layout_words));
    b->last_layout_words = layout_words, b->elements += okl_elements(domain, domain->all);

    *added = (item){0, kernel, word_count};
    added->words->layout = repeats ? b->last->words->layout : layout;
    for (int32_t n = 0; n < call->buffer_count; n++)
        added->words[1 + n].address = n < given && !tensors[n].strides && on_cpu ? (char *)zeros : tensors[n].data;
    memcpy(added->words + 1 + call->buffer_count, scalars, scalar_count * sizeof *scalars);
    const int64_t rank = added->words->layout[1];
    if (!on_cpu && rank > 1 && has_too_many_axes(added)) return b->has_too_many_axes = true, false;
    if ((!b->last || b->last->kernel != kernel) && !hold(b, Py_NewRef(kernel))) return false;
    b->last = *(b->last ? &b->last->next : &b->first) = added;
    return true;
}

static bool broadcast_sizes(batch *b, const okl_descriptor *call, PyObject *sizes, okl_domain *domain) {
    okl_tensor inputs[OKL_MOST_INPUTS];
    int32_t misfit;
    if (PyTuple_Size(sizes) != call->input_count) return false;
    for (int32_t n = 0; n < call->input_count; n++)
        if (!read_sizes(b, field(sizes, n), &inputs[n])) return false;
    return !okl_broadcast(call, inputs, domain, &misfit);
}

static bool has_its_shape(const okl_tensor *tensor, const okl_domain *domain, const okl_buffer *buffer) {
    int64_t room[OKL_DENSE_WORDS(domain)];
    const okl_tensor needed = okl_dense_tensor(domain, buffer, room);
    return tensor->rank == needed.rank && !memcmp(tensor->sizes, needed.sizes, needed.rank * sizeof *room);
}

/* With `sizes`, the tensors are a backward pass's, and anything may have happened to them since the forward one. */
static bool add_given(batch *b, PyObject *given, PyObject *made, PyObject *sizes) {
    PyObject *kernel = field(given, 0), *objects = hold(b, PySequence_Tuple(field(given, 1)));
    PyObject *numbers = objects ? hold(b, PySequence_Tuple(field(given, 2))) : 0;
    if (!numbers) return false;
    const okl_descriptor *call = descriptor_field(kernel, KERNEL_DESCRIPTOR);
    const int32_t count = PyTuple_Size(objects), scalar_count = PyTuple_Size(numbers), made_count = PyTuple_Size(made);
    const int64_t place = integer_field(kernel, KERNEL_PLACE);
    const bool is_backward = sizes != Py_None;
    okl_domain domain;
    okl_tensor tensors[call->buffer_count];
    int32_t misfit;
    if (is_backward ? count > call->buffer_count || !broadcast_sizes(b, call, sizes, &domain) : count != call->input_count) return false;
    for (int32_t n = 0; n < count; n++) {
        tensor_facts facts;
        tensors[n] = (okl_tensor){0};
        if (is_backward && field(objects, n) == Py_None) continue;
        if (!read_tensor(b, field(objects, n), is_backward, &tensors[n], &facts)) return false;
        if (facts.dtype != call->buffers[n].dtype || facts.place != place) return false;
        if (is_backward && !has_its_shape(&tensors[n], &domain, &call->buffers[n])) return false;
    }
    if (!is_backward && okl_broadcast(call, tensors, &domain, &misfit)) return false;

    okl_word scalars[scalar_count + 1];
    int64_t positions[made_count + 1];
    const char *roles = PyBytes_AsString(field(kernel, KERNEL_SCALARS));
    if (strlen(roles) != (size_t)scalar_count) return false;
    for (int32_t n = 0; n < scalar_count; n++)
        if (!read_number(roles[n], field(numbers, n), &scalars[n])) return false;
    for (int32_t n = 0; n < made_count; n++) positions[n] = integer_field(made, n);
    return !PyErr_Occurred() && add_item(b, kernel, &domain, tensors, count, positions, made_count, scalars, scalar_count);
}

PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    batch *b = begin_batch();
    bool is_ready = b && use_reader(b, args[0], args[3] != Py_None);
    for (Py_ssize_t n = 0; is_ready && n < PyTuple_Size(args[1]); n++) is_ready = add_given(b, field(args[1], n), args[2], args[3]);
    if (b && b->has_too_many_axes) return answer(b, PyBool_FromLong(false));
    return answer(b, is_ready && b->outputs && launch_items(b) ? Py_NewRef(b->outputs) : 0);
}

PyObject *dense_layout(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const okl_descriptor *call = (const okl_descriptor *)PyBytes_AsString(args[0]);
    okl_domain domain;
    okl_tensor tensors[call->buffer_count];
    batch *b = begin_batch();
    bool is_ready = b && broadcast_sizes(b, call, args[1], &domain) && can_launch(call, &domain);
    for (int32_t n = 0; is_ready && n < call->buffer_count; n++) {
        tensors[n] = (okl_tensor){0};
        if (field(args[2], n) == Py_True) is_ready = make_dense(b, &domain, &call->buffers[n], &tensors[n]);
    }
    int64_t *words = is_ready ? room_for(b, okl_most_layout_words(call, &domain) * sizeof *words) : 0;
    return answer(b, words ? tuple_of(okl_write_layout(call, &domain, tensors, words), words, 0) : 0);
}

PyObject *find_overlap(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const Py_ssize_t total = PyTuple_Size(args[1]);
    batch *b = begin_batch();
    okl_tensor *tensors = b && use_reader(b, args[0], true) ? room_for(b, total * sizeof *tensors) : 0;
    okl_access *accesses = tensors ? room_for(b, 2 * total * sizeof *accesses) : 0;
    int64_t readable = 0;
    for (Py_ssize_t n = 0; accesses && n < total && !PyErr_Occurred(); n++) {
        tensor_facts facts;
        if (read_tensor(b, field(args[1], n), true, &tensors[n], &facts))
            accesses[readable++] = (okl_access){.tensor = &tensors[n], .is_written = field(args[2], n) == Py_True};
    }
    const okl_tensor *pair[2];
    const bool overlaps = !PyErr_Occurred() && okl_find_overlap(accesses, readable, pair);
    return answer(b, overlaps ? Py_BuildValue("nn", pair[0] - tensors, pair[1] - tensors) : 0);
}
