/* Checks many torch tensors and reads their addresses, several times quicker than asking each from Python.
 * It is called with the interpreter's lock held. */
#include "abi.h"

enum { GROUP = 32, LINE = 64 };

typedef struct { /* DLTensor, of DLPack 1 */
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *sizes, *strides;
    uint64_t offset;
} tensor_view;

typedef struct { /* from _adapters/torch/scan.py */
    char *(*item)(void *list, intptr_t index);
    int (*view_of)(void *object, tensor_view *view);
    char *plain_types[2];
    uintptr_t plain_keys; /* any other dispatch key means that memory does not simply hold the values */
    /* What DLPack does not show, as offsets: */
    intptr_t type_at, tensor_at;  /* in the Python object */
    intptr_t keys_at, storage_at; /* in its tensor */
    intptr_t memory_at, size_at;  /* in that one's storage */
} torch_setup;

static char *field(const char *start, intptr_t offset) { return *(char *const *)(start + offset); }

static uint64_t mixed(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15u;
    return digest ^ digest >> 29;
}

/* Finds the storages of plain tensors. A loop for each link of the chain lets their cache misses overlap. */
static int find_storages(const torch_setup *torch, char *const *objects, int count, char **storages) {
    char *tensors[GROUP];
    for (int n = 0; n < count; n++) {
        char *type = field(objects[n], torch->type_at);
        if (type != torch->plain_types[0] && type != torch->plain_types[1]) return 0;
        if (!(tensors[n] = field(objects[n], torch->tensor_at))) return 0;
        for (int line = 0; line < 4; line++) __builtin_prefetch(tensors[n] + line * LINE);
    }
    for (int n = 0; n < count; n++) {
        if ((uintptr_t)field(tensors[n], torch->keys_at) & ~torch->plain_keys) return 0;
        if (!(storages[n] = field(tensors[n], torch->storage_at))) return 0;
        for (int line = 0; line < 2; line++) __builtin_prefetch(storages[n] + line * LINE);
    }
    return 1;
}

static int fits(const torch_setup *torch, const tensor_view *view, const char *storage) {
    uint64_t elements = 1;
    for (int axis = 0; axis < view->rank; axis++) {
        if (!view->sizes[axis]) return 1;
        elements += (view->sizes[axis] - 1) * view->strides[axis];
    }
    uintptr_t memory = (uintptr_t)field(storage, torch->memory_at), size = (uintptr_t)field(storage, torch->size_at);
    return memory && (uintptr_t)view->data + view->offset + elements * (view->bits / 8) <= memory + size;
}

/* Writes each tensor's address, and returns one digest of all their dtypes, sizes and strides.
 * It returns 0 unless all are plain CPU tensors that lie within their storages. */
OKL_EXPORT uint64_t okl_scan_torch(const torch_setup *torch, void *list, intptr_t count, uintptr_t *addresses) {
    uint64_t digest = count;
    for (intptr_t first = 0; first < count; first += GROUP) {
        char *objects[GROUP], *storages[GROUP];
        int size = count - first < GROUP ? (int)(count - first) : GROUP;
        for (int n = 0; n < size; n++) {
            if (!(objects[n] = torch->item(list, first + n))) return 0;
            __builtin_prefetch(objects[n]);
        }
        if (!find_storages(torch, objects, size, storages)) return 0;
        for (int n = 0; n < size; n++) {
            tensor_view view;
            if (torch->view_of(objects[n], &view) || (view.rank && !view.strides)) return 0;
            if (!fits(torch, &view, storages[n])) return 0;
            addresses[first + n] = (uintptr_t)view.data + view.offset;
            digest = mixed(digest, (uint64_t)view.rank << 32 | (uint64_t)view.lanes << 16 | view.kind << 8 | view.bits);
            for (int axis = 0; axis < view.rank; axis++)
                digest = mixed(mixed(digest, view.sizes[axis]), view.strides[axis]);
        }
    }
    return digest | 1;
}
