/* Stands in for SDAA's vectors. The host compiler's own supply the operators. */
#ifndef OKL_EMULATED_SIMD_H
#define OKL_EMULATED_SIMD_H

#include "sdaa_runtime.h"

struct half {
    uint16_t bits;
};

typedef float floatv16 __attribute__((vector_size(64)));
typedef int intv16 __attribute__((vector_size(64)));
struct halfv16 {
    half lanes[16];
    half operator[](int lane) const { return lanes[lane]; }
};

namespace okl_sdaa {

/* A vector's address has to be a multiple of its size. */
OKL_EMULATOR_API void load_vector(void *vector, const void *from, size_t bytes);
OKL_EMULATOR_API void store_vector(const void *vector, void *to, size_t bytes);
OKL_EMULATOR_API void repeat(void *vector, const void *lane);

enum Function { SQRT, EXP, LOG };
OKL_EMULATOR_API void apply(Function function, void *vector);
OKL_EMULATOR_API void widen(void *floats, const void *halves);
OKL_EMULATOR_API void narrow(void *halves, const void *floats);

} // namespace okl_sdaa

inline void simd_load(floatv16 &vector, const float *from) { okl_sdaa::load_vector(&vector, from, sizeof vector); }
inline void simd_load(intv16 &vector, const int *from) { okl_sdaa::load_vector(&vector, from, sizeof vector); }
inline void simd_load(halfv16 &vector, const half *from) { okl_sdaa::load_vector(&vector, from, sizeof vector); }
inline void simd_store(const floatv16 &vector, float *to) { okl_sdaa::store_vector(&vector, to, sizeof vector); }
inline void simd_store(const intv16 &vector, int *to) { okl_sdaa::store_vector(&vector, to, sizeof vector); }
inline void simd_store(const halfv16 &vector, half *to) { okl_sdaa::store_vector(&vector, to, sizeof vector); }

inline floatv16 simd_stretch(float lane) { floatv16 all; return okl_sdaa::repeat(&all, &lane), all; }
inline intv16 simd_stretch(int lane) { intv16 all; return okl_sdaa::repeat(&all, &lane), all; }
inline intv16 simd_seleq(intv16 test, intv16 if_zero, intv16 otherwise) { return test == 0 ? if_zero : otherwise; }

inline floatv16 simd_sqrt(floatv16 x) { return okl_sdaa::apply(okl_sdaa::SQRT, &x), x; }
inline floatv16 simd_exp(floatv16 x) { return okl_sdaa::apply(okl_sdaa::EXP, &x), x; }
inline floatv16 simd_log(floatv16 x) { return okl_sdaa::apply(okl_sdaa::LOG, &x), x; }
inline floatv16 simd_cvt_h2f(halfv16 x) { floatv16 wide; return okl_sdaa::widen(&wide, &x), wide; }
inline halfv16 simd_cvt_f2h(floatv16 x) { halfv16 narrow; return okl_sdaa::narrow(&narrow, &x), narrow; }

#endif
