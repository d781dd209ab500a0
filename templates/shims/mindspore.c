/* The entry point of a MindSpore Custom op of the "aot" kind. Its buffers are the inputs, then the outputs. */
#include "opkiln_shim.h"

OKL_EXPORT int okl_mindspore(int count, void **buffers, int *ranks, int64_t **shapes, const char **dtypes, void *stream,
                             void *extra) {
    (void)ranks, (void)shapes, (void)dtypes, (void)stream, (void)extra;
    char error[512] = "";
    int status = okl_shim_run(1, count, buffers, error, sizeof error);
    if (status) fprintf(stderr, "opkiln: %s\n", error); /* MindSpore's exception can hold only the status */
    return status;
}
