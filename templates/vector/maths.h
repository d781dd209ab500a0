/* Elementary functions on vectors of float, to within a few units in the last place.
 * The polynomials are minimax fits of the function and range named beside them. */
#ifndef OKL_MATHS_H
#define OKL_MATHS_H

#include "simd.h"

#define OKL_K(constant) ((okl_f32){OKL_EACH(OKL_LANE_SAME, constant)})
#define OKL_LN2_HIGH 0x1.62ep-1f /* few bits, so that its multiples are exact */
#define OKL_LN2_LOW 0x1.0bfbe8p-15f
#define OKL_ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

/* exp(x) = 2^n * (1 + rest). `power` is a float whose low bits hold n + bias. */
typedef struct {
    okl_f32 rest;
    okl_i32 power;
} okl_exp_parts;

OKL_INLINE okl_exp_parts okl_split_exp(okl_f32 x, float bias) {
    okl_f32 rounded = okl_fma(x, OKL_K(0x1.715476p0f), okl_splat_f32(OKL_ROUNDER + bias));
    okl_f32 n = rounded - (OKL_ROUNDER + bias);
    okl_f32 r = okl_fma(n, OKL_K(-OKL_LN2_LOW), okl_fma(n, OKL_K(-OKL_LN2_HIGH), x));
    okl_f32 square = r * r;
    /* (expm1(r) - r) / r^2 for |r| <= ln(2) / 2 */
    okl_f32 high = okl_fma(OKL_K(0.00138706749f), square, okl_fma(OKL_K(0.00836626533f), r, OKL_K(0.0416674353f)));
    okl_f32 p = okl_fma(high, square, okl_fma(OKL_K(0.166665465f), r, OKL_K(0.49999997f)));
    return (okl_exp_parts){okl_fma(p, square, r), (okl_i32)rounded};
}

OKL_INLINE okl_f32 okl_exp_f32(okl_f32 x) {
    okl_exp_parts parts = okl_split_exp(okl_at_most(OKL_K(89.0f), x), 254.0f);
    /* Two factors reach both the subnormals and infinity. Where the answer is zero, a zero factor
     * avoids the slow path that some processors take on underflow. */
    okl_i32 half = parts.power >> 1;
    okl_f32 first = (okl_f32)(half << 23), second = (okl_f32)((parts.power - half) << 23);
    okl_bool nonzero = ~(x < -104.0f);
    return (okl_f32)((okl_i32)okl_fma(parts.rest, first, first) & nonzero) * (okl_f32)((okl_i32)second & nonzero);
}

OKL_INLINE okl_f32 okl_sigmoid_f32(okl_f32 x) {
    okl_exp_parts parts = okl_split_exp(okl_at_least(OKL_K(-20.0f), okl_at_most(OKL_K(89.0f), -x)), 127.0f);
    okl_f32 scale = (okl_f32)(parts.power << 23); /* 2^128 is infinite, so the answer ends in exactly 0 */
    return 1.0f / okl_fma(parts.rest + 1.0f, scale, OKL_K(1.0f));
}

/* For -87 <= x <= 88. */
OKL_INLINE okl_f32 okl_expm1_moderate(okl_f32 x) {
    okl_exp_parts parts = okl_split_exp(x, 127.0f);
    okl_f32 scale = (okl_f32)(parts.power << 23);
    return okl_fma(parts.rest, scale, scale - 1.0f);
}

OKL_INLINE okl_f32 okl_expm1_f32(okl_f32 x) {
    okl_bool large = x > 64.0f; /* exp(x - 1) cannot overflow before the answer does */
    okl_f32 held = okl_at_least(OKL_K(-20.0f), okl_at_most(OKL_K(89.0f), x));
    okl_f32 y = okl_expm1_moderate(okl_where_f32(large, held - 1.0f, held));
    return okl_with_sign_of(okl_where_f32(large, y * 0x1.5bf0a8p1f, y), x);
}

OKL_INLINE okl_f32 okl_tanh_f32(okl_f32 x) {
    okl_f32 magnitude = okl_at_most(OKL_K(10.0f), okl_abs_f32(x));
    okl_f32 e = okl_expm1_moderate(magnitude + magnitude);
    return okl_with_sign_of(e / (e + 2.0f), x);
}

OKL_INLINE okl_f32 okl_erf_f32(okl_f32 x) {
    okl_f32 a = okl_at_most(OKL_K(4.0f), okl_abs_f32(x));
    /* log(erfc(a)) / a for 0 <= a <= 4, in two halves that run side by side */
    okl_f32 square = a * a;
    okl_f32 high = okl_fma(okl_fma(OKL_K(-3.48196481e-05f), a, OKL_K(0.000343513908f)), square,
                           okl_fma(OKL_K(-0.00116145425f), a, OKL_K(-0.00030922037f)));
    okl_f32 p = okl_fma(high, square, okl_fma(OKL_K(0.0193799324f), a, OKL_K(-0.10282924f)));
    p = okl_fma(okl_fma(p, a, OKL_K(-0.636615157f)), a, OKL_K(-1.12837923f));
    return okl_with_sign_of(okl_abs_f32(okl_expm1_moderate(p * a)), x);
}

OKL_INLINE okl_f32 okl_log_f32(okl_f32 x) {
    okl_bool subnormal = x < 0x1p-126f;
    okl_i32 bits = (okl_i32)okl_where_f32(subnormal, x * 0x1p23f, x);
    okl_i32 power = (bits - 0x3f3504f3) >> 23; /* so that the rest lies from sqrt(1/2) to sqrt(2) */
    okl_f32 f = (okl_f32)(bits - (power << 23)) - 1.0f;
    okl_f32 n = okl_convert(power - (subnormal & 23), f32);
    /* (log1p(f) - f) / f^2 */
    okl_f32 p = okl_fma(OKL_K(-0.0762317032f), f, OKL_K(0.129147291f));
    p = okl_fma(p, f, OKL_K(-0.132475004f));
    p = okl_fma(p, f, OKL_K(0.141805962f));
    p = okl_fma(p, f, OKL_K(-0.166084304f));
    p = okl_fma(p, f, OKL_K(0.200020134f));
    p = okl_fma(p, f, OKL_K(-0.250016093f));
    p = okl_fma(p, f, OKL_K(0.333333254f));
    p = okl_fma(p, f, OKL_K(-0.499999881f));
    okl_f32 y = okl_fma(n, OKL_K(OKL_LN2_HIGH), f + okl_fma(p, f * f, n * OKL_LN2_LOW));
    okl_f32 special = okl_where_f32(x == 0.0f, OKL_K(-OKL_INFINITY), (okl_i32)x | (x < 0.0f));
    return okl_where_f32((x > 0.0f) & (x < OKL_INFINITY), y, special);
}

OKL_INLINE okl_f32 okl_log1p_f32(okl_f32 x) {
    okl_f32 sum = x + 1.0f;
    okl_f32 lost = (x - (sum - 1.0f)) / sum; /* what rounding the sum took from the logarithm */
    okl_f32 y = okl_log_f32(sum) + (okl_f32)((okl_i32)lost & (lost == lost));
    return okl_with_sign_of(y, x);
}

/* sin(x + quarters * pi / 2) */
OKL_OUTLINE okl_f32 okl_turned_sine(okl_f32 x, int quarters) {
    if (okl_any(okl_abs_f32(x) > 0x1p20f)) { /* beyond this, reducing in double is not enough */
        okl_bool far = okl_abs_f32(x) > 0x1p20f;
        okl_f32 y = okl_turned_sine((okl_f32)((okl_i32)x & ~far), quarters);
        for (int lane = 0; lane < OKL_LANES; lane++)
            if (far[lane]) y[lane] = quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
        return y;
    }
    okl_f64 wide = okl_convert(x, f64);
    okl_f64 n = wide * 0x1.45f306dc9c883p-1 + 0x1.8p52 - 0x1.8p52;
    okl_f32 r = okl_convert(wide - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, f32);
    okl_i32 quadrant = (okl_i32)(okl_convert(n, f32) + OKL_ROUNDER) + quarters;
    okl_f32 s = r * r;
    /* (sin(r) / r - 1) / s and (cos(r) - 1) / s for |r| <= pi / 4 */
    okl_f32 sine = okl_fma(okl_fma(OKL_K(-0.000195184082f), s, OKL_K(0.0083321901f)), s, OKL_K(-0.166666552f));
    okl_f32 cosine = okl_fma(okl_fma(OKL_K(2.44306611e-05f), s, OKL_K(-0.00138873013f)), s, OKL_K(0.0416666456f));
    sine = okl_with_sign_of(okl_fma(sine * s, r, r), r);
    cosine = okl_fma(okl_fma(cosine, s, OKL_K(-0.5f)), s, OKL_K(1.0f));
    return (okl_f32)(okl_where_i32((quadrant & 1) == 0, (okl_i32)sine, (okl_i32)cosine) ^ (quadrant & 2) << 30);
}

#define okl_sin_f32(x) okl_turned_sine(x, 0)
#define okl_cos_f32(x) okl_turned_sine(x, 1)
#define okl_rsqrt_f32(x) (1.0f / okl_sqrt_f32(x))

/* Only for exponents that are not small constants: exp(y * log(x)) would lose several digits. */
OKL_OUTLINE okl_f32 okl_pow_f32(okl_f32 x, okl_f32 y) {
    for (int lane = 0; lane < OKL_LANES; lane++) x[lane] = __builtin_powf(x[lane], y[lane]);
    return x;
}

#endif
