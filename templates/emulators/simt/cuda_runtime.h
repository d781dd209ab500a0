/* Stands in for the little of CUDA's runtime that generated kernels use. */
#ifndef OKL_EMULATOR_CUDA_RUNTIME_H
#define OKL_EMULATOR_CUDA_RUNTIME_H

#include "device.h"

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
    cudaErrorNoKernelImageForDevice = 209
};
typedef struct okl_emulator_stream *cudaStream_t;

static inline const char *cudaGetErrorString(cudaError_t) { return "a GPU would refuse this launch's shape"; }
static inline cudaError_t cudaGetLastError() { return cudaSuccess; }

template <class Argument>
static cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 blocks, dim3 threads, void **arguments,
                                    size_t shared, cudaStream_t) {
    return okl_emulator::launch(kernel, blocks, threads, arguments, shared) ? cudaSuccess
                                                                            : cudaErrorInvalidConfiguration;
}

__forceinline__ uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance) {
    if (~mask) okl_emulator::violate("shuffle", "only shuffles of a whole warp are emulated");
    return okl_emulator::shuffle_xor(value, distance);
}

#endif
