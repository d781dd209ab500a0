/* A GPU's blocks, warps and memories on the CPU, under the names that CUDA and HIP share.
 * OKL_EMULATED_WARP is the number of threads in a warp. */
#ifndef OKL_EMULATOR_BLOCKS_H
#define OKL_EMULATOR_BLOCKS_H

#include "emulator.h"

namespace okl_emulator {

struct Index {
    unsigned x, y, z;
    Index(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) Quad {
    unsigned x, y, z, w;
};

struct Grid {
    Index blocks, threads;
    size_t shared_bytes;
    unsigned warp;
    void (*call)(const void *kernel, const void *argument);
    const void *kernel, *argument;
};

extern OKL_EMULATOR_API Index thread_index, block_index, block_size;

/* Gives false for a shape that a GPU would refuse. */
OKL_EMULATOR_API bool run(const Grid &grid);
/* All who take part must come from the same call in the code. */
OKL_EMULATOR_API void barrier();
OKL_EMULATOR_API uint32_t shuffle_xor(uint32_t value, unsigned distance);
OKL_EMULATOR_API void read_global(uint32_t *words, int64_t address, int bytes);
OKL_EMULATOR_API void write_global(const uint32_t *words, int64_t address, int bytes);

#ifdef OKL_EMULATED_WARP
template <class Argument>
bool launch(void (*kernel)(Argument), Index blocks, Index threads, void **arguments, size_t shared_bytes) {
    static_assert(sizeof(Argument) <= 4096, "a kernel's arguments are limited to 4 KB");
    const auto call = [](const void *entry, const void *argument) {
        ((void (*)(Argument))entry)(*(const Argument *)argument);
    };
    return run({blocks, threads, shared_bytes, OKL_EMULATED_WARP, call, (const void *)kernel, arguments[0]});
}
#endif

} // namespace okl_emulator

extern "C" OKL_EMULATOR_API okl_emulator::Quad okl_emulator_shared_memory[];

#endif
