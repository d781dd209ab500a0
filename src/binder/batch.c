/* A call's memory and references. The interpreter's lock guards all that is static in the binder. */
#include <stdlib.h>

#include "binder.h"

#ifdef __SANITIZE_ADDRESS__ /* each allocation is then a block of its own, whose bounds are checked */
enum { CHUNK_BYTES = 0, MOST_IDLE_CHUNKS = 0 };
#else
enum { CHUNK_BYTES = 32 << 10, MOST_IDLE_CHUNKS = 256 };
#endif

typedef struct chunk {
    struct chunk *next;
    size_t bytes;
} chunk;

typedef struct held {
    struct held *next;
    PyObject *object;
} held;

/* malloc would return a long list's memory to the system after each step, and fault it in again at the next. */
static chunk *idle_chunks;
static int idle_count;

void *room_for(batch *b, size_t bytes) {
    bytes = (bytes + 7) & -8;
    if (bytes > (size_t)(b->spare_end - b->spare)) {
        const size_t size = bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES;
        chunk *fresh = size == CHUNK_BYTES ? idle_chunks : 0;
        if (fresh) idle_chunks = fresh->next, idle_count--;
        else if (!(fresh = malloc(sizeof *fresh + size))) return PyErr_NoMemory();
        *fresh = (chunk){b->chunks, size};
        b->chunks = fresh, b->spare = (char *)(fresh + 1), b->spare_end = b->spare + size;
    }
    return (b->spare += bytes) - bytes;
}

batch *begin_batch(void) {
    batch first = {0}, *b = room_for(&first, sizeof *b);
    if (b) *b = first;
    return b;
}

void end_batch(batch *b) {
    for (held *reference = b->held; reference; reference = reference->next) Py_DecRef(reference->object);
    for (chunk *used = b->chunks, *next; used; used = next) { /* the last holds the batch itself */
        next = used->next;
        if (used->bytes != CHUNK_BYTES || idle_count == MOST_IDLE_CHUNKS) free(used);
        else used->next = idle_chunks, idle_chunks = used, idle_count++;
    }
}

PyObject *hold(batch *b, PyObject *new_reference) {
    held *reference = new_reference ? room_for(b, sizeof *reference) : 0;
    if (!reference) return Py_DecRef(new_reference), NULL;
    *reference = (held){b->held, new_reference};
    b->held = reference;
    return new_reference;
}

int truth_of(PyObject *new_reference) {
    const int truth = new_reference == Py_True ? 1 : new_reference ? PyObject_IsTrue(new_reference) : -1;
    Py_DecRef(new_reference);
    return truth;
}

bool take_integer(PyObject *new_reference, int64_t *value) {
    PyObject *integer = new_reference;
    if (integer && integer->type != &PyLong_Type) integer = PyNumber_Index(integer), Py_DecRef(new_reference);
    if (!integer) return false;
    *value = (intptr_t)PyLong_AsVoidPtr(integer); /* an address may have its top bit set */
    Py_DecRef(integer);
    return *value || !PyErr_Occurred();
}

PyObject *tuple_of(int32_t count, const int64_t *values, int shift) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t n = 0; tuple && n < count; n++) {
        PyObject *value = PyLong_FromLongLong(values[n] >> shift);
        if (!value) return Py_DecRef(tuple), NULL;
        PyTuple_SetItem(tuple, n, value);
    }
    return tuple;
}
