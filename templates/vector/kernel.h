/* Everything that a generated kernel is written in. */
#ifndef OKL_KERNEL_H
#define OKL_KERNEL_H

#include "driver.h"
#include "glibc.h"
#include "maths.h"
#include "storage.h"

#define OKL_FOLD_LANES(op, type, lanes, running)                                                     \
    do {                                                                                             \
        const okl_##type lanes_ = lanes;                                                             \
        __typeof__(running) strip_ = okl_across_##op##_##type(&lanes_);                              \
        running = okl_fold_##op(running, strip_);                                                    \
    } while (0)

/* The gradient of a broadcast argument is added to what is there. */
#define okl_add_two(dtype, address, a, b)                                                            \
    okl_store_two(dtype, address, okl_load(dtype, address) + (a), okl_load(dtype, address + sizeof(okl_raw_##dtype)) + (b))
#define okl_add_few(dtype, address, x, count) okl_store_few(dtype, address, okl_load_few(dtype, address, count) + (x), count)

/* For a step that moves `column_bytes` for each lane. */
#define okl_prefetch(address, column_bytes)                                                          \
    do {                                                                                             \
        __builtin_prefetch(address);                                                                 \
        if (column_bytes * OKL_LANES > 64) __builtin_prefetch(address + 64);                         \
        if (column_bytes * OKL_LANES > 128) __builtin_prefetch(address + 128), __builtin_prefetch(address + 192); \
    } while (0)

/* Arithmetic among scalars, in double or int64. */
#define okl_host_maximum okl_fold_amax
#define okl_host_minimum okl_fold_amin
#define okl_host_abs(x) ((x) <= 0 ? 0 - (x) : (x))
#define okl_host_sign(x) (((x) > 0) - ((x) < 0))
#define okl_host_round __builtin_nearbyint
#define okl_host_rsqrt(x) (1 / __builtin_sqrt(x))
#define okl_host_sigmoid(x) (1 / (1 + __builtin_exp(-(x))))

#endif
