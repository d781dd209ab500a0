/* A compiler is used only after it has built and linked this, with the flags of a real build. */
#include "simd.h"

void okl_trial(okl_f32 *x) { *x = okl_sqrt_f32(okl_fma(x[0], x[1], x[2])); }
