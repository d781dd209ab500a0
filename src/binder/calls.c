/* From an op's arguments to the entries of its table, an item at a time. A call with no list has one item. */
#include <string.h>

#include "binder.h"

enum { MOST_PARAMETERS = 64 };

typedef struct {
    PyObject *table, *values[MOST_PARAMETERS]; /* a list has become a tuple, which no other thread can change */
    const uint8_t *roles;
    int32_t parameter_count, lead;
    uint64_t lists; /* a bit for each parameter */

    /* The item that was read last. */
    struct {
        PyObject *reader;
        int64_t place;
        uint16_t parameters[MOST_PARAMETERS]; /* a dtype and its need of a gradient, or a choice's number. 0: absent */
    } key, entry_key;
    PyObject *objects[MOST_PARAMETERS], *entry;
    okl_tensor inputs[MOST_PARAMETERS];
    int64_t handles[MOST_PARAMETERS];
    okl_word scalars[MOST_PARAMETERS];
    int64_t places[MOST_PARAMETERS];
    int32_t input_count, scalar_count;
    okl_domain domain;
} reading;

static size_t key_bytes(const reading *r) { return (const char *)&r->key.parameters[r->parameter_count] - (const char *)&r->key; }

static PyObject *value_at(const reading *r, int32_t position, Py_ssize_t number) {
    return r->lists >> position & 1 ? field(r->values[position], number) : r->values[position];
}

/* `kwargs` may be NULL. A missing argument takes a default that no role accepts. */
static bool bind(batch *b, reading *r, PyObject *table, PyObject *args, PyObject *kwargs) {
    PyObject *defaults = field(table, TABLE_DEFAULTS), *name, *value;
    const Py_ssize_t given = PyTuple_Size(args);
    r->table = table, r->roles = (const uint8_t *)PyBytes_AsString(field(table, TABLE_ROLES));
    r->parameter_count = PyTuple_Size(defaults), r->lead = integer_field(table, TABLE_LEAD), r->lists = 0, r->entry = 0;
    if (given < 0 || given > (kwargs ? integer_field(table, TABLE_POSITIONAL) : r->parameter_count)) return false;
    for (int32_t n = 0; n < r->parameter_count; n++) r->values[n] = field(n < given ? args : defaults, n);
    for (Py_ssize_t cursor = 0; kwargs && PyDict_Next(kwargs, &cursor, &name, &value);) {
        PyObject *position = PyDict_GetItem(field(table, TABLE_POSITIONS), name);
        if (!position || PyLong_AsLongLong(position) < given) return false;
        r->values[PyLong_AsLongLong(position)] = value;
    }
    b->count = 1;
    for (int32_t n = 0; n < r->parameter_count; n++) {
        if ((r->values[n]->type != &PyList_Type && r->values[n]->type != &PyTuple_Type) || r->roles[n] == OPTION) continue;
        if (!(r->values[n] = hold(b, PySequence_Tuple(r->values[n])))) return false;
        if (r->lists && PyTuple_Size(r->values[n]) != b->count) return false;
        b->count = PyTuple_Size(r->values[n]), r->lists |= (uint64_t)1 << n;
    }
    b->has_lists = r->lists;
    r->key.reader = b->count ? PyDict_GetItem(field(table, TABLE_READERS), value_at(r, r->lead, 0)->type) : 0;
    return r->key.reader && use_reader(b, r->key.reader, true);
}

static uint16_t choice_of(PyObject *choices, PyObject *value) {
    const PyObject *type = value->type;
    if (type != &PyBool_Type && type != &PyUnicode_Type && type != &PyLong_Type && type != &PyFloat_Type && value != Py_None) return 0;
    uint16_t equal = 0; /* True stands for 1, unless it is a choice itself */
    for (Py_ssize_t n = 0; n < PyTuple_Size(choices); n++) {
        if (PyObject_RichCompareBool(field(choices, n), value, Py_EQ) != 1) continue;
        if (field(choices, n)->type == type) return n + 1;
        if (!equal) equal = n + 1;
    }
    return equal;
}

static bool read_scalar(batch *b, const reading *r, int32_t position, PyObject *value, okl_word *word) {
    const int role = r->roles[position] & ROLE_MASK;
    if (value->type != &PyLong_Type && value->type != &PyBool_Type && (value->type != &PyFloat_Type || role != REAL))
        value = hold(b, PyObject_CallFunction(field(r->table, TABLE_NUMBER), "OiO", value, position, value_at(r, r->lead, 0)));
    if (!value || value == Py_None) return false;
    return read_number(role, value, word) || (PyErr_Clear(), false); /* it is too large */
}

/* Makes the item's key. With `only_lists`, the item before has left all else in place. */
static bool read_item(batch *b, reading *r, Py_ssize_t number, bool only_lists) {
    r->input_count = r->scalar_count = 0;
    for (int32_t n = 0; n < r->parameter_count; n++) {
        const int role = r->roles[n] & ROLE_MASK;
        const bool is_list = r->lists >> n & 1, is_tensor = role <= WRITTEN_TENSOR;
        uint16_t *key = &r->key.parameters[n];
        PyObject *value = value_at(r, n, number);
        tensor_facts facts;
        if (value == Py_None && r->roles[n] & OPTIONAL && !is_list) {
            *key = 0;
            continue;
        }
        const int32_t slot = is_tensor ? r->input_count++ : role == OPTION ? 0 : r->scalar_count++;
        if (only_lists && !is_list) continue;
        if (is_list && is_tensor && b->count >= WARMED_TOGETHER && number % WARMED_TOGETHER == 0) warm_tensors(b, r->values[n], number);
        if (role == OPTION) {
            if (!(*key = choice_of(field(field(r->table, TABLE_CHOICES), n), value))) return false;
        } else if (!is_tensor) {
            if (!(*key = read_scalar(b, r, n, value, &r->scalars[slot]))) return false;
        } else {
            if (!read_tensor(b, r->objects[slot] = value, true, &r->inputs[slot], &facts)) return false;
            if (role == WRITTEN_TENSOR && facts.is_read_only) return false;
            *key = 2 * facts.dtype + facts.needs_gradient, r->places[slot] = facts.place, r->handles[slot] = facts.handle;
        }
    }
    for (int32_t n = 1; n < r->input_count; n++)
        if (r->places[n] != r->places[0]) return false;
    r->key.place = r->places[0];
    return true;
}

/* Whether the table has an entry for the item's key, and its tensors fit together. */
static bool find_entry(batch *b, reading *r) {
    int32_t misfit;
    if (!r->entry || memcmp(&r->key, &r->entry_key, key_bytes(r))) {
        PyObject *key = PyBytes_FromStringAndSize((const char *)&r->key, key_bytes(r));
        PyObject *entry = key ? PyDict_GetItem(field(r->table, TABLE_ENTRIES), key) : 0;
        Py_DecRef(key);
        if (!(r->entry = entry ? hold(b, Py_NewRef(entry)) : 0)) return false;
        PyObject *holds = field(entry, ENTRY_HOLDS);
        if (holds != Py_None && truth_of(PyObject_CallNoArgs(holds)) < 1) return r->entry = 0, false;
        memcpy(&r->entry_key, &r->key, key_bytes(r));
    }
    return !okl_broadcast(descriptor_field(r->entry, ENTRY_DESCRIPTOR), r->inputs, &r->domain, &misfit);
}

static bool is_empty(const reading *r) { return !okl_elements(&r->domain, r->domain.all); }

/* Notes what the item reads and writes, list by list. `tracked` has a bit for each input whose writes autograd must hear of. */
static bool note_accesses(batch *b, const reading *r, const okl_descriptor *call, uint64_t tracked, okl_access *accesses) {
    okl_tensor *copies = room_for(b, r->input_count * sizeof *copies);
    for (int32_t n = 0; copies && n < r->input_count; n++) {
        copies[n] = r->inputs[n];
        accesses[n * b->count] = (okl_access){.tensor = &copies[n], .is_written = call->buffers[n].written};
        if (!call->buffers[n].written || !(tracked >> n & 1)) continue;
        if (r->handles[n]) b->written_handles[b->handle_count++] = r->handles[n];
        else if (PyList_Append(b->written, r->objects[n])) return false;
    }
    return copies;
}

/* Checks every item and allocates its results, from the first, which has been read and has its entry. */
static bool add_items(batch *b, reading *r, uint64_t tracked) {
    const okl_descriptor *call = descriptor_field(r->entry, ENTRY_DESCRIPTOR); /* all items have one structure */
    okl_tensor tensors[call->buffer_count];
    int64_t results[call->result_count + 1];
    okl_access *accesses = 0;
    const okl_tensor *pair[2];
    b->result_count = call->result_count, b->returns_tuple = field(r->entry, ENTRY_RETURNS_TUPLE) == Py_True;
    for (int32_t n = 0; n < call->result_count; n++) results[n] = call->input_count + n;
    for (int32_t n = 0; n < call->input_count && !accesses; n++) {
        if (!call->buffers[n].written) continue;
        if (!(b->written = hold(b, PyList_New(0))) || !(accesses = room_for(b, 2 * b->count * call->input_count * sizeof *accesses))) return false;
        if (!(b->written_handles = room_for(b, b->count * call->input_count * sizeof(int64_t)))) return false;
    }
    for (Py_ssize_t number = 0; number < b->count; number++) {
        if (number && !(read_item(b, r, number, true) && find_entry(b, r))) return false;
        PyObject *kernel = field(r->entry, ENTRY_KERNEL);
        if (kernel == Py_None) return false;
        if (accesses && !note_accesses(b, r, call, tracked, accesses + number)) return false;
        if (b->has_lists && !call->result_count && is_empty(r)) continue; /* as a rank's shard of a parameter may be */
        memcpy(tensors, r->inputs, r->input_count * sizeof *tensors);
        if (!add_item(b, kernel, &r->domain, tensors, r->input_count, results, call->result_count, r->scalars, r->scalar_count)) return false;
    }
    return !accesses || !okl_find_overlap(accesses, b->count * call->input_count, pair);
}

static PyObject *result_of(const batch *b, Py_ssize_t number) {
    if (!b->has_lists) return Py_NewRef(PyList_GetItem(b->outputs, number));
    PyObject *list = PyList_New(b->count);
    for (Py_ssize_t n = 0; list && n < b->count; n++)
        PyList_SetItem(list, n, Py_NewRef(PyList_GetItem(b->outputs, n * b->result_count + number)));
    return list;
}

/* Does the work, and gives the results as the op's function returns them. */
static PyObject *launched(batch *b) {
    if (b->written && !mark_written(b)) return 0;
    if (!launch_items(b)) return 0;
    if (!b->returns_tuple) return b->result_count ? result_of(b, 0) : Py_NewRef(Py_None);
    PyObject *results = hold(b, PyTuple_New(b->result_count));
    for (Py_ssize_t n = 0; results && n < b->result_count; n++) {
        PyObject *result = result_of(b, n);
        if (!result || PyTuple_SetItem(results, n, result)) return 0;
    }
    return results ? Py_NewRef(results) : 0;
}

/* Hands the item to the framework's autograd, with its tensors, its scalars and its tensors' sizes. */
static PyObject *recorded(batch *b, const reading *r, PyObject *record) {
    PyObject *tensors = hold(b, PyTuple_New(r->input_count)), *sizes = hold(b, PyTuple_New(r->input_count));
    PyObject *scalars = hold(b, PyTuple_New(r->scalar_count));
    if (!tensors || !sizes || !scalars) return 0;
    for (int32_t n = 0; n < r->input_count; n++) {
        PyTuple_SetItem(tensors, n, Py_NewRef(r->objects[n]));
        PyTuple_SetItem(sizes, n, tuple_of(r->inputs[n].rank, r->inputs[n].sizes, 0));
    }
    for (int32_t n = 0, slot = 0; n < r->parameter_count; n++) {
        const int role = r->roles[n] & ROLE_MASK;
        if (role <= WRITTEN_TENSOR || role == OPTION || !r->key.parameters[n]) continue;
        const okl_word word = r->scalars[slot];
        PyTuple_SetItem(scalars, slot++, role == REAL   ? PyFloat_FromDouble(word.real)
                                         : role == FLAG ? PyBool_FromLong(word.integer)
                                                        : PyLong_FromLongLong(word.integer));
    }
    return PyErr_Occurred() ? 0 : PyObject_CallFunctionObjArgs(record, tensors, scalars, sizes, NULL);
}

static bool begin_call(batch *b, reading *r, PyObject *table, PyObject *args, PyObject *kwargs) {
    return b && bind(b, r, table, args, kwargs) && !b->is_watched && read_item(b, r, 0, false) && find_entry(b, r);
}

PyObject *call(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    batch *b = begin_batch();
    reading *r = b ? room_for(b, sizeof *r) : 0;
    if (r && begin_call(b, r, args[0], args[2], args[3]) && !truth_of(PyObject_CallNoArgs(field(b->reader, READER_IS_PROFILING)))) {
        PyObject *record = field(r->entry, ENTRY_RECORD);
        if (record != Py_None && !b->has_lists && !is_empty(r)) return answer(b, recorded(b, r, record));
        if (add_items(b, r, UINT64_MAX)) return answer(b, launched(b));
    }
    if (b) end_batch(b);
    return PyErr_Occurred() ? 0 : PyObject_CallFunctionObjArgs(args[1], args[2], args[3], NULL);
}

static void end_prepared(PyObject *capsule) { end_batch(PyCapsule_GetPointer(capsule, "opkiln call")); }

PyObject *prepare(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    batch *b = begin_batch();
    reading *r = b && hold(b, Py_NewRef(args[1])) ? room_for(b, sizeof *r) : 0;
    const bool is_ready = r && begin_call(b, r, args[0], args[1], 0) && add_items(b, r, PyLong_AsLongLong(args[2]));
    PyObject *capsule = is_ready ? PyCapsule_New(b, "opkiln call", end_prepared) : 0;
    return capsule ? capsule : answer(b, 0);
}

PyObject *finish(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    batch *b = PyCapsule_GetPointer(args[0], "opkiln call");
    return b ? launched(b) : 0;
}

PyObject *recognise(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    batch *b = begin_batch();
    reading *r = b ? room_for(b, sizeof *r) : 0;
    PyObject *found = r && bind(b, r, args[0], args[1], 0) ? hold(b, PyList_New(b->count)) : 0;
    bool is_read = false;
    for (Py_ssize_t n = 0; found && n < b->count && !PyErr_Occurred(); n++) {
        if (!(is_read = read_item(b, r, n, is_read))) PyList_SetItem(found, n, Py_NewRef(Py_None));
        else if (find_entry(b, r) && !is_empty(r)) PyList_SetItem(found, n, Py_NewRef(r->entry));
        else PyList_SetItem(found, n, PyBytes_FromStringAndSize((const char *)&r->key, key_bytes(r)));
    }
    return answer(b, found && !PyErr_Occurred() ? Py_NewRef(found) : 0);
}
