/* Stands in for BANG C: just what opkiln's kernels call. Define __BANG_ARCH__ and __MLU_NRAM_SIZE__, as cncc does. */
#ifndef OKL_EMULATED_MLU_H
#define OKL_EMULATED_MLU_H

#include "emulator.h"

#define __mlu_global__
#define __mlu_func__
#define __nram__ __attribute__((section("okl_nram_section"), used))
#define taskId okl_bang::task()
#define taskDim okl_bang::tasks()

namespace okl_bang {
OKL_EMULATOR_API int task();
OKL_EMULATOR_API int tasks();
} // namespace okl_bang

struct half {
    uint16_t bits;
};
struct bfloat16_t {
    uint16_t bits;
};
enum mluMemcpyDirection_t { GDRAM2NRAM, NRAM2GDRAM, NRAM2NRAM };

#pragma GCC visibility push(default)

/* `more` counts the rows after the first. */
void __memcpy(void *to, const void *from, int bytes, mluMemcpyDirection_t, int to_pitch = 0, int from_pitch = 0, int more = 0);
void __memcpy_async(void *to, const void *from, int bytes, mluMemcpyDirection_t, int to_pitch = 0, int from_pitch = 0, int more = 0);
void __sync() noexcept;
void __bang_atomic_reduce_add(float *to, const float *from, int n);

#define OKL_BANG_ARITHMETIC(T)                                     \
    void __bang_add(T *to, const T *a, const T *b, int n);         \
    void __bang_sub(T *to, const T *a, const T *b, int n);         \
    void __bang_mul(T *to, const T *a, const T *b, int n);         \
    void __bang_add_scalar(T *to, const T *a, T b, int n);         \
    void __bang_mul_scalar(T *to, const T *a, T b, int n);         \
    void __bang_write_value(T *to, int n, T value);
OKL_BANG_ARITHMETIC(float)
OKL_BANG_ARITHMETIC(int32_t)
#undef OKL_BANG_ARITHMETIC

void __bang_lt(float *to, const float *a, const float *b, int n);
void __bang_le(float *to, const float *a, const float *b, int n);
void __bang_eq(float *to, const float *a, const float *b, int n);
void __bang_lt_scalar(float *to, const float *a, float b, int n);
void __bang_le_scalar(float *to, const float *a, float b, int n);
void __bang_eq_scalar(float *to, const float *a, float b, int n);
void __bang_gt_scalar(float *to, const float *a, float b, int n);
void __bang_ge_scalar(float *to, const float *a, float b, int n);

void __bang_abs(float *to, const float *x, int n);
void __bang_sqrt(float *to, const float *x, int n);
void __bang_pow2(float *to, const float *x, int n);
void __bang_log2(float *to, const float *x, int n);
void __bang_floor(float *to, const float *x, int n);

void __bang_move(void *to, const void *from, int bytes);
void __bang_band(int8_t *to, const int8_t *a, const int8_t *b, int bytes);
void __bang_bor(int8_t *to, const int8_t *a, const int8_t *b, int bytes);
void __bang_bnot(int8_t *to, const int8_t *x, int bytes);

/* `position` is of a fixed point. Only 0 is emulated. */
void __bang_half2float(float *to, const half *from, int n);
void __bang_float2half_rn(half *to, const float *from, int n);
void __bang_int82float(float *to, const int8_t *from, int n, int position);
void __bang_float2int8_rd(int8_t *to, const float *from, int n, int position);
void __bang_int322float_rn(float *to, const int32_t *from, int n, int position);
void __bang_float2int32_tz(int32_t *to, const float *from, int n, int position);

float __bang_sum(const float *x, int n);
/* These write the value, and then the bits of its index. */
void __bang_argmax(float *to, const float *x, int n);
void __bang_argmin(float *to, const float *x, int n);

#if !defined(__BANG_ARCH__) || __BANG_ARCH__ >= 592
void __bang_div(float *to, const float *a, const float *b, int n);
void __bang_bfloat162float(float *to, const bfloat16_t *from, int n);
void __bang_float2bfloat16_rn(bfloat16_t *to, const float *from, int n);
#endif

#pragma GCC visibility pop

#endif
