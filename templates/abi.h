/* The C ABI of every library that opkiln generates, version 1.
 *
 * A library exports one okl_function for each direction of each variant; its manifest names them.
 * The caller allocates everything, and nothing is kept between calls. */
#ifndef OKL_ABI_H
#define OKL_ABI_H

#include <stdint.h>

enum {
    OKL_OK = 0,
    OKL_NEEDS_WORKSPACE = 1, /* nothing was written; workspace_needed says how much to pass */
    OKL_BAD_CALL = 2,        /* nothing was written; see error */
    OKL_BAD_DATA = 3,        /* a requirement on the values failed; see error. A device gives NaN instead */
    OKL_DEVICE_ERROR = 4     /* a launch failed; see error */
};

/* Calls worker(job) on at most `threads` threads, the caller's among them, and returns when all
 * have. The workers share out the work themselves, so one call is enough. GOMP_parallel fits. */
typedef void (*okl_parallel)(void (*worker)(void *), void *job, unsigned threads, unsigned flags);

typedef struct {
    int64_t size; /* of this struct, which grows only at its end */
    int64_t device; /* its index. The caller has made it the current one */
    void *stream;
    okl_parallel parallel; /* NULL: use the calling thread alone */
    int64_t threads;       /* on a device, how many cores or multiprocessors it has */
    char *workspace;       /* in the same memory as the buffers */
    int64_t workspace_size;
    int64_t workspace_needed;
    char *error;
    int64_t error_size;
} okl_context;

/* A call has one item for each entry of its lists. An item is these words, in order:
 *   its layout;
 *   the address of each buffer, where NULL skips a saved value or a gradient, and on a device reads as zeros;
 *   each scalar, as `real` for a float and as `integer` for an int or a flag. */
typedef union {
    const int64_t *layout;
    char *address;
    double real;
    int64_t integer;
} okl_word;

/* A layout is these 64-bit words, in order:
 *   width: the length of a row, at least 1;
 *   rank: the number of leading axes, at least 1, then the length of each, at least 1;
 *   the extents that the manifest lists;
 *   an okl_view for each operand. A buffer has one operand, or one per block if it is split. */
typedef struct {
    int64_t offset;        /* from the buffer's address. This and the strides are in bytes */
    int64_t column_stride; /* 0 broadcasts */
    int64_t lane_stride;   /* from the even to the odd element of a pair */
    /* Nonzero for the gradient of a broadcast argument, which is a sum with this many elements. The
     * strides then address a dense float32 array of them, which ends up in the buffer as runs of
     * sum_run elements that start sum_pitch bytes apart. */
    int64_t sum_count;
    int64_t sum_run;
    int64_t sum_pitch;
    int64_t strides[]; /* one for each leading axis */
} okl_view;
enum { OKL_VIEW_WORDS = 6 }; /* before the strides */

typedef int32_t okl_function(okl_context *context, int64_t count, const okl_word *items);

#define OKL_EXPORT __attribute__((visibility("default")))

#endif
