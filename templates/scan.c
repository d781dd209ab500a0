/* Reads the addresses and forms of many tensors through DLPack's exchange API, which is several times
 * quicker than asking each from Python. It is called with the interpreter's lock held. */
#include "abi.h"

typedef struct { /* DLTensor, of DLPack 1 */
    char *data;
    int32_t device_type, device_id, rank;
    uint32_t dtype;
    const int64_t *sizes, *strides;
    uint64_t offset;
} tensor_view;

static uint64_t mixed(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15u;
    return digest ^ digest >> 29;
}

/* Writes each tensor's address, then one digest of all their devices, dtypes, sizes and strides. */
OKL_EXPORT int okl_scan(void *list, intptr_t count, void *(*item)(void *, intptr_t),
                        int (*view_of)(void *, tensor_view *), uint64_t *words) {
    uint64_t digest = count;
    for (intptr_t n = 0; n < count; n++) {
        tensor_view view;
        void *tensor = item(list, n);
        if (!tensor || view_of(tensor, &view)) return -1;
        words[n] = (uintptr_t)view.data + view.offset;
        digest = mixed(digest, (uint64_t)view.device_type << 32 | (uint32_t)view.device_id);
        digest = mixed(digest, (uint64_t)view.rank << 32 | view.dtype);
        for (int axis = 0; axis < view.rank; axis++)
            digest = mixed(mixed(digest, view.sizes[axis]), view.strides ? view.strides[axis] : -1);
    }
    words[count] = digest;
    return 0;
}
