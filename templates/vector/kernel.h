/* Everything that a generated kernel is written in. */
#ifndef OKL_KERNEL_H
#define OKL_KERNEL_H

#include "driver.h"
#include "maths.h"
#include "storage.h"

/* A reduction alternates between two accumulators, so that a step need not wait for the one before. */
#define OKL_FOLD_START(type, name, identity) okl_##type name##_next = okl_splat_##type(identity), name##_last = name##_next
#define OKL_FOLD(op, type, name, x)                                                                  \
    do {                                                                                             \
        okl_##type value_ = x, folded_ = okl_fold_##op##_##type(value_, name##_next);                \
        name##_next = name##_last;                                                                   \
        name##_last = folded_;                                                                       \
    } while (0)
#define OKL_FOLD_END(op, type, name, running)                                                        \
    do {                                                                                             \
        okl_##type both_ = okl_fold_##op##_##type(name##_next, name##_last);                         \
        __typeof__(running) strip_ = okl_across_##op##_##type(&both_);                               \
        running = okl_fold_##op(running, strip_);                                                    \
    } while (0)

/* The gradient of a broadcast argument is added to float32 sums. */
#define okl_add_to(address, x) okl_store(float32, address, okl_load(float32, address) + (x))
#define okl_add_to_few(address, x, count) okl_store_few(float32, address, okl_load_few(float32, address, count) + (x), count)

/* Arithmetic among scalars, in double or int64. */
#define okl_host_maximum okl_fold_amax
#define okl_host_minimum okl_fold_amin
#define okl_host_abs(x) ((x) <= 0 ? 0 - (x) : (x))
#define okl_host_sign(x) (((x) > 0) - ((x) < 0))
#define okl_host_round __builtin_nearbyint
#define okl_host_rsqrt(x) (1 / __builtin_sqrt(x))
#define okl_host_sigmoid(x) (1 / (1 + __builtin_exp(-(x))))

#endif
