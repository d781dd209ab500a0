/* Every call that the release's docs/backends.md asks of a tile chip, and no other, without plain.h.
 * A vendor's header is like this one. Do not add to it: kernels must go on needing nothing more. */
#include <math.h>
#include <string.h>

#include "toy_sdk.h"

#define OKL_DEVICE inline
#define OKL_KERNEL static
#define OKL_START(kernel, cores, context, launch) toy_launch(kernel, (int)(cores), (context)->stream, launch)

#include "primitives.h"

static inline const char *okl_launch_error(okl_context *) { return toy_last_error(); }

/* Not a pointer, so a kernel can reach on-chip memory only through the calls. */
struct okl_tile {
    int32_t offset;
};
inline okl_tile okl_at(okl_tile tile, int32_t bytes) { return {tile.offset + bytes}; }

class okl_chip {
  public:
    okl_chip(int32_t load_bytes, int32_t store_bytes, int32_t work_bytes)
        : load_bytes_(load_bytes), store_bytes_(store_bytes), work_bytes_(work_bytes) {}

    int32_t core() const { return toy_core(); }
    int32_t cores() const { return toy_cores(); }
    okl_tile work() const { return {0}; }

    okl_tile begin_loads() { return {work_bytes_ + begun_++ % 2 * load_bytes_}; }
    void load(okl_tile to, int32_t to_pitch, int64_t address, int64_t pitch, int32_t rows, int32_t bytes) {
        for (int32_t row = 0; row < rows; row++) toy_read(at(to) + row * to_pitch, (char *)address + row * pitch, bytes);
    }
    void end_loads(okl_tile &) {}
    okl_tile await_loads() { return {work_bytes_ + awaited_++ % 2 * load_bytes_}; }
    void release_loads(okl_tile &) {}

    okl_tile begin_stores() { return {work_bytes_ + 2 * load_bytes_ + stored_++ % 2 * store_bytes_}; }
    void send_stores(okl_tile &) {}
    void store(int64_t address, int64_t pitch, okl_tile from, int32_t from_pitch, int32_t rows, int32_t bytes) {
        for (int32_t row = 0; row < rows; row++) toy_write((char *)address + row * pitch, at(from) + row * from_pitch, bytes);
    }
    void store_add(int64_t address, okl_tile from, int32_t n) {
        for (int32_t i = 0; i < n; i++) poke<float>(address + 4 * i, peek<float>(address + 4 * i) + get<float>(from, i));
    }
    void end_stores(okl_tile &) {}

    template <class T> T peek(int64_t address) {
        T value;
        toy_read(&value, (char *)address, sizeof value);
        return value;
    }
    template <class T> void poke(int64_t address, T value) { toy_write((char *)address, &value, sizeof value); }
    template <class T> T get(okl_tile tile, int32_t lane) { return ((T *)at(tile))[lane]; }
    template <class T> void set(okl_tile tile, int32_t lane, T value) { ((T *)at(tile))[lane] = value; }
    void begin_scalar() {}
    void end_scalar() {}

#define LANE(T, tile) ((T *)(memory_ + (tile).offset))[i]
#define BECOMES(T, value) \
    for (int32_t i = 0; i < n; i++) LANE(T, to) = (T)(value)
    template <class T> void add(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(T, LANE(T, a) + LANE(T, b)); }
    template <class T> void sub(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(T, LANE(T, a) - LANE(T, b)); }
    template <class T> void mul(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(T, LANE(T, a) * LANE(T, b)); }
    template <class T> void add_scalar(okl_tile to, okl_tile a, T b, int32_t n) { BECOMES(T, LANE(T, a) + b); }
    template <class T> void mul_scalar(okl_tile to, okl_tile a, T b, int32_t n) { BECOMES(T, LANE(T, a) * b); }
    template <class T> void maximum(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(T, greater(LANE(T, a), LANE(T, b))); }
    template <class T> void minimum(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(T, lesser(LANE(T, a), LANE(T, b))); }
    template <class T> void fill(okl_tile to, T value, int32_t n) { BECOMES(T, value); }
    void move(okl_tile to, okl_tile from, int32_t n) { BECOMES(int32_t, LANE(int32_t, from)); }
    void div(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(float, LANE(float, a) / LANE(float, b)); }
    void abs(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, fabsf(LANE(float, x))); }
    void sqrt(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, sqrtf(LANE(float, x))); }
    void exp(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, expf(LANE(float, x))); }
    void log(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, logf(LANE(float, x))); }
    void floor(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, floorf(LANE(float, x))); }
    void round(okl_tile to, okl_tile x, int32_t n) { BECOMES(float, rintf(LANE(float, x))); }
    void bit_and(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(int32_t, LANE(int32_t, a) & LANE(int32_t, b)); }
    void bit_or(okl_tile to, okl_tile a, okl_tile b, int32_t n) { BECOMES(int32_t, LANE(int32_t, a) | LANE(int32_t, b)); }
    void shift_left(okl_tile to, okl_tile x, int32_t bits, int32_t n) { BECOMES(uint32_t, LANE(uint32_t, x) << bits); }
    void shift_right(okl_tile to, okl_tile x, int32_t bits, int32_t n) { BECOMES(int32_t, LANE(int32_t, x) >> bits); }
    void count_up(okl_tile to, int32_t first, int32_t n) { BECOMES(int32_t, first + i); }

    template <int Test, class Right, class Otherwise>
    void choose(okl_tile to, okl_tile left, Right right, okl_tile chosen, Otherwise otherwise, int32_t n) {
        BECOMES(int32_t, holds<Test>(LANE(float, left), operand<float>(right, i)) ? LANE(int32_t, chosen) : operand<int32_t>(otherwise, i));
    }

    template <int Dtype> void to_float(okl_tile to, okl_tile from, okl_tile, int32_t n) {
        if constexpr (Dtype == OKL_FLOAT16) BECOMES(float, (widened<10, 15>(LANE(uint16_t, from))));
        else if constexpr (Dtype == OKL_BFLOAT16) BECOMES(float, (widened<7, 127>(LANE(uint16_t, from))));
        else BECOMES(float, LANE(decltype(integer<Dtype>()), from));
    }
    template <int Dtype> void from_float(okl_tile to, okl_tile from, okl_tile, int32_t n) {
        if constexpr (Dtype == OKL_FLOAT16) BECOMES(uint16_t, (narrowed<10, 15>(LANE(float, from))));
        else if constexpr (Dtype == OKL_BFLOAT16) BECOMES(uint16_t, (narrowed<7, 127>(LANE(float, from))));
        else BECOMES(decltype(integer<Dtype>()), llrintf(truncf(LANE(float, from))));
    }

    template <int Fold> void reduce(okl_tile to, okl_tile from, const okl_span &span) {
        static_assert(Fold == OKL_SUM || Fold == OKL_AMAX || Fold == OKL_AMIN);
        for (int32_t row = 0; row < span.rows; row++) {
            const float *values = (float *)at(from) + row * span.pitch;
            double total = values[0];
            for (int32_t i = 1; i < span.columns; i++)
                total = Fold == OKL_SUM ? total + values[i] : Fold == OKL_AMAX ? fmax(total, values[i]) : fmin(total, values[i]);
            set<float>(to, row, (float)total);
        }
    }
    void spread(okl_tile to, okl_tile from, const okl_span &span) {
        for (int32_t row = 0; row < span.rows; row++) fill(okl_at(to, 4 * row * span.pitch), get<int32_t>(from, row), span.pitch);
    }
    void unzip(okl_tile even, okl_tile odd, okl_tile from, okl_tile, int32_t n) {
        for (int32_t i = 0; i < 2 * n; i++) set(i % 2 ? odd : even, i / 2, LANE(int32_t, from));
    }
    void zip(okl_tile to, okl_tile even, okl_tile odd, okl_tile, okl_tile, int32_t n) {
        for (int32_t i = 0; i < 2 * n; i++) LANE(int32_t, to) = get<int32_t>(i % 2 ? odd : even, i / 2);
    }
#undef BECOMES
#undef LANE

  private:
    static char *at(okl_tile tile) { return memory_ + tile.offset; }
    static int32_t greater(int32_t a, int32_t b) { return a > b ? a : b; }
    static int32_t lesser(int32_t a, int32_t b) { return a < b ? a : b; }

    template <class T> T operand(okl_tile tile, int32_t lane) { return get<T>(tile, lane); }
    template <class T> T operand(float value, int32_t) {
        T bits;
        memcpy(&bits, &value, sizeof bits);
        return bits;
    }

    template <int Test> static bool holds(float a, float b) {
        static_assert(Test == OKL_LT || Test == OKL_LE || Test == OKL_EQ || Test == OKL_GT || Test == OKL_GE);
        return Test == OKL_LT ? a < b : Test == OKL_LE ? a <= b : Test == OKL_EQ ? a == b : Test == OKL_GT ? a > b : a >= b;
    }

    /* For any other dtype this is void, and the kernel does not compile. */
    template <int Dtype> static auto integer() {
        if constexpr (Dtype == OKL_INT8) return int8_t();
        else if constexpr (Dtype == OKL_UINT8) return uint8_t();
        else if constexpr (Dtype == OKL_INT16) return int16_t();
        else if constexpr (Dtype == OKL_INT32) return int32_t();
        else if constexpr (Dtype == OKL_INT64) return int64_t();
    }

    /* A 16-bit float has that many bits of fraction, and that bias in its exponent. */
    template <int Fraction, int Bias> static float widened(uint16_t bits) {
        const int exponent = (bits & 0x7fff) >> Fraction, fraction = bits % (1 << Fraction);
        const float size = exponent == 2 * Bias + 1 ? (fraction ? NAN : INFINITY)
                           : exponent               ? ldexpf(fraction + (1 << Fraction), exponent - Bias - Fraction)
                                                    : ldexpf(fraction, 1 - Bias - Fraction);
        return bits >> 15 ? -size : size;
    }
    template <int Fraction, int Bias> static uint16_t narrowed(float x) {
        const int sign = signbit(x) ? 0x8000 : 0, infinity = (2 * Bias + 1) << Fraction;
        if (!isfinite(x)) return isnan(x) ? 0x7fff : sign | infinity;
        const int exponent = greater(ilogbf(x), 1 - Bias), units = (int)rint(ldexp(fabs((double)x), Fraction - exponent));
        return sign | lesser(((exponent + Bias - 1) << Fraction) + units, infinity);
    }

    alignas(64) static inline TOY_LOCAL char memory_[TOY_SCRATCHPAD_BYTES];
    const int32_t load_bytes_, store_bytes_, work_bytes_;
    int32_t begun_ = 0, awaited_ = 0, stored_ = 0;
};
