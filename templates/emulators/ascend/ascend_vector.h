/* Ascend C's vector calls, in the forms that take a count. A scalar must be exactly the tensors' type. */
#ifndef OKL_EMULATOR_ASCEND_VECTOR_H
#define OKL_EMULATOR_ASCEND_VECTOR_H

#include "ascend_copies.h"

namespace AscendC {

using RoundMode = okl_ascend::Rounding;
using CMPMODE = okl_ascend::Comparison;
using SELMODE = okl_ascend::Selection;

#define OKL_UNARY(name, operation, set)                                                                                \
    template <class T> void name(const LocalTensor<T> &to, const LocalTensor<T> &a, int32_t count, OKL_SITE) {         \
        OKL_TAKES(name, set);                                                                                          \
        okl_ascend::elementwise({#name, site}, okl_ascend::Operation::operation, okl_ascend::type_of<T>,               \
                                to.okl_local, a.okl_local, {nullptr, nullptr}, count);                                 \
    }

#define OKL_BINARY(name, operation, set)                                                                               \
    template <class T>                                                                                                 \
    void name(const LocalTensor<T> &to, const LocalTensor<T> &a, const LocalTensor<T> &b, int32_t count, OKL_SITE) {   \
        OKL_TAKES(name, set);                                                                                          \
        okl_ascend::elementwise({#name, site}, okl_ascend::Operation::operation, okl_ascend::type_of<T>,               \
                                to.okl_local, a.okl_local, {&b.okl_local, nullptr}, count);                            \
    }

#define OKL_WITH_SCALAR(name, operation, set)                                                                          \
    template <class T>                                                                                                 \
    void name(const LocalTensor<T> &to, const LocalTensor<T> &a, const T &b, int32_t count, OKL_SITE) {                \
        OKL_TAKES(name, set);                                                                                          \
        okl_ascend::elementwise({#name, site}, okl_ascend::Operation::operation, okl_ascend::type_of<T>,               \
                                to.okl_local, a.okl_local, {nullptr, &b}, count);                                      \
    }

#define OKL_EXTREMUM(name, operation)                                                                                  \
    template <class T>                                                                                                 \
    void name(const LocalTensor<T> &to, const LocalTensor<T> &from, const LocalTensor<T> &work, int32_t count,         \
              bool index = false, OKL_SITE) {                                                                          \
        OKL_TAKES(name, REALS);                                                                                        \
        okl_ascend::reduce({#name, site}, okl_ascend::Operation::operation, okl_ascend::type_of<T>, to.okl_local,      \
                           from.okl_local, work.okl_local, count, index);                                              \
    }

OKL_BINARY(Add, ADD, ARITHMETIC)
OKL_BINARY(Sub, SUB, ARITHMETIC)
OKL_BINARY(Mul, MUL, ARITHMETIC)
OKL_BINARY(Max, MAX, ARITHMETIC)
OKL_BINARY(Min, MIN, ARITHMETIC)
OKL_BINARY(Div, DIV, REALS)
OKL_BINARY(And, AND, BITS)
OKL_BINARY(Or, OR, BITS)
OKL_WITH_SCALAR(Adds, ADD, ARITHMETIC)
OKL_WITH_SCALAR(Muls, MUL, ARITHMETIC)
OKL_WITH_SCALAR(Maxs, MAX, ARITHMETIC)
OKL_WITH_SCALAR(Mins, MIN, ARITHMETIC)
OKL_WITH_SCALAR(ShiftLeft, SHIFT_LEFT, SHIFTED)
OKL_WITH_SCALAR(ShiftRight, SHIFT_RIGHT, SHIFTED)
OKL_UNARY(Abs, ABS, REALS)
OKL_UNARY(Sqrt, SQRT, REALS)
OKL_UNARY(Exp, EXP, REALS)
OKL_UNARY(Ln, LN, REALS)
OKL_UNARY(Not, NOT, BITS)
OKL_EXTREMUM(ReduceMax, MAX)
OKL_EXTREMUM(ReduceMin, MIN)

#undef OKL_UNARY
#undef OKL_BINARY
#undef OKL_WITH_SCALAR
#undef OKL_EXTREMUM

template <class T>
void ReduceSum(const LocalTensor<T> &to, const LocalTensor<T> &from, const LocalTensor<T> &work, int32_t count,
               OKL_SITE) {
    OKL_TAKES(ReduceSum, REALS);
    okl_ascend::reduce({"ReduceSum", site}, okl_ascend::Operation::ADD, okl_ascend::type_of<T>, to.okl_local,
                       from.okl_local, work.okl_local, count, false);
}

template <class T> void Duplicate(const LocalTensor<T> &to, const T &value, int32_t count, OKL_SITE) {
    OKL_TAKES(Duplicate, MOVED);
    okl_ascend::duplicate({"Duplicate", site}, okl_ascend::type_of<T>, to.okl_local, &value, count);
}

template <class T> void CreateVecIndex(const LocalTensor<T> &to, const T &first, uint32_t count, OKL_SITE) {
    OKL_TAKES(CreateVecIndex, NUMBERS);
    okl_ascend::progression({"CreateVecIndex", site}, okl_ascend::type_of<T>, to.okl_local, &first, nullptr, count);
}

template <class T>
void ArithProgression(const LocalTensor<T> &to, const T &first, const T &step, int32_t count, OKL_SITE) {
    OKL_TAKES(ArithProgression, NUMBERS);
    okl_ascend::progression({"ArithProgression", site}, okl_ascend::type_of<T>, to.okl_local, &first, &step, count);
}

template <class T>
void Gather(const LocalTensor<T> &to, const LocalTensor<T> &from, const LocalTensor<uint32_t> &offsets, uint32_t base,
            uint32_t count, OKL_SITE) {
    OKL_TAKES(Gather, MOVED);
    okl_ascend::gather({"Gather", site}, okl_ascend::type_of<T>, to.okl_local, from.okl_local, offsets.okl_local, base,
                       count);
}

template <class T, class Mask>
void Compare(const LocalTensor<Mask> &mask, const LocalTensor<T> &a, const LocalTensor<T> &b, CMPMODE mode,
             uint32_t count, OKL_SITE) {
    OKL_TAKES(Compare, COMPARED);
    static_assert(okl_ascend::same<Mask, uint8_t>, "dtype: Compare writes a mask of uint8_t");
    okl_ascend::compare({"Compare", site}, mode, okl_ascend::type_of<T>, mask.okl_local, a.okl_local,
                        {&b.okl_local, nullptr}, count);
}

template <class T, class Mask>
void CompareScalar(const LocalTensor<Mask> &mask, const LocalTensor<T> &a, const T &b, CMPMODE mode, uint32_t count,
                   OKL_SITE) {
    OKL_TAKES(CompareScalar, COMPARED);
    static_assert(okl_ascend::same<Mask, uint8_t>, "dtype: CompareScalar writes a mask of uint8_t");
    okl_ascend::compare({"CompareScalar", site}, mode, okl_ascend::type_of<T>, mask.okl_local, a.okl_local,
                        {nullptr, &b}, count);
}

template <class T, class Mask>
void Select(const LocalTensor<T> &to, const LocalTensor<Mask> &mask, const LocalTensor<T> &a, const LocalTensor<T> &b,
            SELMODE mode, uint32_t count, OKL_SITE) {
    OKL_TAKES(Select, REALS);
    static_assert(okl_ascend::same<Mask, uint8_t>, "dtype: Select reads a mask of uint8_t");
    okl_ascend::select({"Select", site}, mode, okl_ascend::type_of<T>, to.okl_local, mask.okl_local, a.okl_local,
                       {&b.okl_local, nullptr}, count);
}

template <class T, class Mask>
void Select(const LocalTensor<T> &to, const LocalTensor<Mask> &mask, const LocalTensor<T> &a, const T &b, SELMODE mode,
            uint32_t count, OKL_SITE) {
    OKL_TAKES(Select, REALS);
    static_assert(okl_ascend::same<Mask, uint8_t>, "dtype: Select reads a mask of uint8_t");
    okl_ascend::select({"Select", site}, mode, okl_ascend::type_of<T>, to.okl_local, mask.okl_local, a.okl_local,
                       {nullptr, &b}, count);
}

template <class To, class From>
void Cast(const LocalTensor<To> &to, const LocalTensor<From> &from, RoundMode mode, uint32_t count, OKL_SITE) {
    static_assert(okl_ascend::cast_modes(okl_ascend::type_of<From>, okl_ascend::type_of<To>, OKL_EMULATED_ARCH) != 0,
                  "dtype: Cast does not convert between these types");
    okl_ascend::cast({"Cast", site}, mode, okl_ascend::type_of<To>, to.okl_local, okl_ascend::type_of<From>,
                     from.okl_local, count);
}

} // namespace AscendC

#endif
