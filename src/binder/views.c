/* Reads numbers, and tensors: through DLPack's exchange API where the framework has it, and else through its adapter. */
#include "binder.h"

struct dl_tensor { /* DLTensor, of DLPack 1 */
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *sizes, *strides;
    uint64_t offset;
};

typedef struct { /* DLPackExchangeAPI */
    uint32_t major, minor;
    void *earlier_members[4];
    int (*view_of)(PyObject *, dl_tensor *);
} dl_exchange;

enum { DL_CPU = 1, DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

/* In the order of DTYPE_CODES, which start at 1. */
static const struct {
    uint8_t kind, bits;
} dtypes[] = {{0, 0},       {DL_FLOAT, 32}, {DL_FLOAT, 16}, {DL_BFLOAT, 16}, {DL_INT, 8},   {DL_UINT, 8},
              {DL_INT, 16}, {DL_INT, 32},   {DL_INT, 64},   {DL_BOOL, 8},    {DL_FLOAT, 64}};

/* A method of torch's that takes no argument. Calling its C function spares a third of the cost of asking. */
typedef struct {
    const char *spelt;
    PyObject *name, *owner;
    PyObject *(*function)(PyObject *self, PyObject *unused);
} method;

static method is_neg = {"is_neg"}, untyped_storage = {"untyped_storage"}, data_ptr = {"data_ptr"}, nbytes = {"nbytes"};
static PyObject *requires_grad;

void start_views(void) { requires_grad = PyUnicode_InternFromString("requires_grad"); }

/* `owner` is the subject's type, or a base whose methods it does not override. */
static PyObject *ask(method *question, PyObject *owner, PyObject *subject) {
    if (question->owner == owner) return question->function(subject, 0);
    if (!question->name && !(question->name = PyUnicode_InternFromString(question->spelt))) return 0;
    PyObject *bound = PyObject_GetAttr(subject, question->name), *answer = bound ? PyObject_CallNoArgs(bound) : 0;
    if (answer && !question->owner && bound->type == &PyCFunction_Type && PyCFunction_GetFlags(bound) == METH_NOARGS)
        question->function = PyCFunction_GetFunction(bound), question->owner = Py_NewRef(owner);
    Py_DecRef(bound);
    return answer;
}

bool use_reader(batch *b, PyObject *reader, bool guarded) {
    if (!hold(b, Py_NewRef(b->reader = reader))) return false;
    PyObject *watchers = field(reader, READER_WATCHERS), *exchange = field(reader, READER_EXCHANGE);
    for (Py_ssize_t n = guarded ? PyTuple_Size(watchers) : 0; n && !b->is_watched; n -= 2) {
        PyObject *state = PyObject_CallNoArgs(field(watchers, n - 2));
        if (!state) return false;
        b->is_watched = PyObject_RichCompareBool(state, field(watchers, n - 1), Py_EQ) != 1;
        Py_DecRef(state);
    }
    b->read = field(reader, b->is_watched ? READER_READ_WATCHED : READER_READ);
    if (exchange == Py_None || b->is_watched) return true;
    const dl_exchange *api = PyCapsule_GetPointer(field(exchange, EXCHANGE_API), "dlpack_exchange_api");
    const int records = !api ? -1 : guarded ? truth_of(PyObject_CallNoArgs(field(exchange, EXCHANGE_IS_RECORDING))) : 0;
    if (records >= 0 && api->major == 1 && (b->view_of = api->view_of)) b->exchange = exchange;
    b->plain_types[0] = field(exchange, EXCHANGE_TENSOR), b->plain_types[1] = field(exchange, EXCHANGE_PARAMETER);
    b->is_recording = records > 0;
    return records >= 0;
}

/* Gives the tensor room for its sizes, and then its strides. */
static int64_t *axes_for(batch *b, okl_tensor *tensor, Py_ssize_t rank) {
    int64_t *words = 0 <= rank && rank <= OKL_MOST_AXES ? room_for(b, 2 * rank * sizeof *words) : 0;
    if (words) tensor->rank = rank, tensor->sizes = words, tensor->strides = words + rank;
    return words;
}

/* DLPack does not tell, and a storage may have been freed or shrunk under its tensors. */
static bool lies_in_storage(batch *b, PyObject *object, const okl_tensor *tensor) {
    int64_t start, bytes, end = (intptr_t)tensor->data + tensor->element_size;
    for (int32_t axis = 0; axis < tensor->rank; axis++) end += (tensor->sizes[axis] - 1) * tensor->strides[axis];
    PyObject *storage = ask(&untyped_storage, b->plain_types[0], object);
    const bool is_known = storage && take_integer(ask(&data_ptr, storage->type, storage), &start) &&
                          take_integer(ask(&nbytes, storage->type, storage), &bytes);
    Py_DecRef(storage);
    return is_known && start && start <= (intptr_t)tensor->data && end <= start + bytes;
}

static bool find_place(batch *b, PyObject *object, const dl_tensor *view, bool guarded, int64_t *place) {
    PyObject *code = PyLong_FromLongLong((int64_t)view->device_type << 32 | (uint32_t)view->device_id);
    if (!code) return false;
    PyObject *places = field(b->exchange, EXCHANGE_PLACES), *found = PyDict_GetItem(places, code);
    if (!found) {
        found = hold(b, PyObject_CallFunctionObjArgs(field(b->exchange, EXCHANGE_FIND_PLACE), object, NULL));
        if (found && found != Py_None) PyDict_SetItem(places, code, found);
    }
    Py_DecRef(code);
    if (!found || found == Py_None) return false;
    *place = integer_field(found, 0);
    PyObject *unreadable = field(found, 1);
    return !guarded || unreadable == Py_None || !truth_of(PyObject_CallFunctionObjArgs(unreadable, object, NULL));
}

static bool is_plain(const batch *b, const PyObject *object) {
    return b->exchange && (object->type == b->plain_types[0] || object->type == b->plain_types[1]);
}

bool read_address(batch *b, PyObject *object, char **address) {
    dl_tensor view;
    int64_t word;
    if (is_plain(b, object) && !b->view_of(object, &view)) return *address = view.data + view.offset, true;
    PyErr_Clear();
    if (!take_integer(PyObject_CallFunctionObjArgs(field(b->reader, READER_ADDRESS), object, NULL), &word)) return false;
    return *address = (char *)word, true;
}

static bool read_exchanged(batch *b, PyObject *object, bool guarded, okl_tensor *tensor, tensor_facts *facts) {
    dl_tensor view;
    if (!is_plain(b, object) || b->view_of(object, &view)) return false;
    *facts = (tensor_facts){0, 1, false, false};
    while (dtypes[facts->dtype].kind != view.kind || dtypes[facts->dtype].bits != view.bits)
        if (++facts->dtype == sizeof dtypes / sizeof *dtypes) return false;
    int64_t *words = view.lanes == 1 && (view.strides || !view.rank) ? axes_for(b, tensor, view.rank) : 0;
    if (!words) return false;
    tensor->data = view.data + view.offset, tensor->element_size = view.bits / 8;
    for (int32_t axis = 0; axis < view.rank; axis++)
        words[axis] = view.sizes[axis], words[view.rank + axis] = view.strides[axis] * tensor->element_size;
    if (view.device_type != DL_CPU && !find_place(b, object, &view, guarded, &facts->place)) return false;
    if (!guarded) return view.data;
    const int needs_gradient = b->is_recording ? truth_of(PyObject_GetAttr(object, requires_grad)) : 0;
    facts->needs_gradient = needs_gradient > 0;
    if (needs_gradient < 0 || truth_of(ask(&is_neg, b->plain_types[0], object))) return false;
    return okl_is_empty(tensor) || lies_in_storage(b, object, tensor);
}

bool read_sizes(batch *b, PyObject *sizes, okl_tensor *tensor) {
    int64_t *words = axes_for(b, tensor, PyTuple_Size(sizes));
    for (int32_t axis = 0; words && axis < tensor->rank; axis++) words[axis] = integer_field(sizes, axis);
    return words && !PyErr_Occurred();
}

static bool read_view(batch *b, PyObject *view, okl_tensor *tensor, tensor_facts *facts) {
    PyObject *strides = field(view, VIEW_STRIDES);
    if (!read_sizes(b, field(view, VIEW_SIZES), tensor) || PyTuple_Size(strides) != tensor->rank) return false;
    const int64_t unit = integer_field(view, VIEW_STRIDE_BYTES);
    for (int32_t axis = 0; axis < tensor->rank; axis++) ((int64_t *)tensor->strides)[axis] = integer_field(strides, axis) * unit;
    *facts = (tensor_facts){integer_field(view, VIEW_PLACE), integer_field(view, VIEW_DTYPE),
                            field(view, VIEW_NEEDS_GRADIENT) == Py_True, field(view, VIEW_READ_ONLY) == Py_True};
    tensor->data = PyLong_AsVoidPtr(field(view, VIEW_ADDRESS));
    tensor->element_size = dtypes[facts->dtype].bits / 8;
    return !PyErr_Occurred() && facts->dtype && (tensor->data || okl_is_empty(tensor));
}

bool read_tensor(batch *b, PyObject *object, bool guarded, okl_tensor *tensor, tensor_facts *facts) {
    if (read_exchanged(b, object, guarded, tensor, facts)) return true;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear(); /* DLPack refuses many tensors, and the adapter knows what to make of them */
    PyObject *view = PyObject_CallFunctionObjArgs(b->read, object, NULL);
    const bool is_read = view && view != Py_None && read_view(b, view, tensor, facts);
    Py_DecRef(view);
    return is_read;
}

bool read_number(int role, PyObject *number, okl_word *word) {
    if (role == REAL) return (word->real = PyFloat_AsDouble(number)) != -1 || !PyErr_Occurred();
    return (word->integer = role == FLAG ? PyObject_IsTrue(number) : PyLong_AsLongLong(number)) != -1 || !PyErr_Occurred();
}
