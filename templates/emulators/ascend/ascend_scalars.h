/* Ascend C's scalar types, and the traits that say which call takes which. */
#ifndef OKL_EMULATOR_ASCEND_SCALARS_H
#define OKL_EMULATOR_ASCEND_SCALARS_H

#include "ascend_interface.h"

/* The scalar unit cannot compute in half: cast to float first. */
class half {
  public:
    half() = default;
    half(float value) : bits(okl_emulator::to_half(value)) {}
    operator float() const { return okl_emulator::from_half(bits); }
    void operator+(half) const = delete;
    void operator-(half) const = delete;
    void operator*(half) const = delete;
    void operator/(half) const = delete;

  private:
    uint16_t bits;
};

/* A C++ cast of this type crashes bisheng, so it has none: use ToFloat and ToBfloat16. */
class bfloat16_t {
    [[maybe_unused]] uint16_t bits;
};

namespace okl_emulator::ascend {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr Type type_of = OTHER;
template <> inline constexpr Type type_of<int8_t> = I8;
template <> inline constexpr Type type_of<uint8_t> = U8;
template <> inline constexpr Type type_of<int16_t> = I16;
template <> inline constexpr Type type_of<uint16_t> = U16;
template <> inline constexpr Type type_of<int32_t> = I32;
template <> inline constexpr Type type_of<uint32_t> = U32;
template <> inline constexpr Type type_of<int64_t> = I64;
template <> inline constexpr Type type_of<uint64_t> = U64;
template <> inline constexpr Type type_of<half> = F16;
template <> inline constexpr Type type_of<bfloat16_t> = BF16;
template <> inline constexpr Type type_of<float> = F32;

/* Sets of types. */
constexpr unsigned REALS = 1 << F16 | 1 << F32;
constexpr unsigned NUMBERS = REALS | 1 << I16 | 1 << I32;
constexpr unsigned ARITHMETIC = NUMBERS | (OKL_EMULATED_ARCH == 3510 ? 1 << BF16 : 0);
constexpr unsigned BITS = 1 << I16 | 1 << U16;
constexpr unsigned SHIFTED = BITS | 1 << I32 | 1 << U32;
constexpr unsigned MOVED = REALS | SHIFTED | 1 << BF16;
constexpr unsigned COMPARED = REALS | 1 << I32;
constexpr unsigned ATOMIC = NUMBERS | 1 << BF16 | 1 << I8;
constexpr unsigned COPIED = (1 << OTHER) - 1;

template <class T, unsigned set> constexpr bool among = (set >> type_of<T> & 1) != 0;

template <class T> struct OnlyFloat {};
template <> struct OnlyFloat<float> {
    using type = float;
};

} // namespace okl_emulator::ascend

/* A template, so that it can live beside <math.h>. */
template <class T> typename okl_emulator::ascend::OnlyFloat<T>::type sqrt(T value) { return __builtin_sqrtf(value); }

namespace AscendC {

inline float ToFloat(const bfloat16_t &value) {
    uint16_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return okl_emulator::from_bfloat16(bits);
}

inline bfloat16_t ToBfloat16(const float &value) {
    uint16_t bits = okl_emulator::to_bfloat16(value);
    bfloat16_t result;
    __builtin_memcpy(static_cast<void *>(&result), &bits, sizeof bits);
    return result;
}

} // namespace AscendC

#endif
