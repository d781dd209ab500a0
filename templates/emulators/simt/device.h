/* What device code sees, in CUDA and in HIP. */
#ifndef OKL_EMULATOR_DEVICE_H
#define OKL_EMULATOR_DEVICE_H

#include "blocks.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ OKL_EMULATOR_API
#define okl_shared_memory okl_emulator_shared_memory
#define threadIdx okl_emulator::thread_index
#define blockIdx okl_emulator::block_index
#define blockDim okl_emulator::block_size

typedef okl_emulator::Index dim3;
typedef okl_emulator::Quad uint4;

__forceinline__ void __syncthreads() { okl_emulator::barrier(); }

/* Declared here because <math.h> takes longer to compile than a kernel. */
extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log1pf(float), tanhf(float), erff(float), sinf(float);
float cosf(float), sqrtf(float), fabsf(float), floorf(float), rintf(float), powf(float, float),
    fmaf(float, float, float);
}
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }

/* The part of a dialect that is written in the chip's own instructions. */
template <int Bytes> __forceinline__ void okl_read(uint32_t *words, int64_t at, bool wanted) {
    if (wanted) okl_emulator::read_global(words, at, Bytes);
}
template <int Bytes> __forceinline__ void okl_write(const uint32_t *words, int64_t at, bool wanted) {
    if (wanted) okl_emulator::write_global(words, at, Bytes);
}

#define OKL_HAS_PREFETCH
static inline void okl_prefetch(int64_t at, bool wanted) {
    if (wanted) okl_emulator::check_read((const void *)at, 1, "a prefetch");
}

static inline float okl_from_float16(uint16_t bits) { return okl_emulator::from_half(bits); }
static inline uint32_t okl_to_float16(float low, float high) {
    return okl_emulator::to_half(low) | (uint32_t)okl_emulator::to_half(high) << 16;
}

static inline float okl_flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
static inline float okl_quick_exp2(float x) { return okl_flushed(exp2f(x)); }
static inline float okl_quick_reciprocal(float x) { return okl_flushed(1 / okl_flushed(x)); }

#endif
