/* Ascend C's copies between global and on-chip memory. */
#ifndef OKL_EMULATOR_ASCEND_COPIES_H
#define OKL_EMULATOR_ASCEND_COPIES_H

#include "ascend_tensors.h"

#define OKL_TAKES(name, set)                                                                                           \
    static_assert(okl_ascend::among<T, okl_ascend::set>, "dtype: " #name " does not support this type")

namespace AscendC {

/* The length and both gaps count units of 32 B. */
struct DataCopyParams {
    DataCopyParams() {}
    DataCopyParams(uint16_t blocks, uint16_t length, uint16_t source_gap, uint16_t destination_gap)
        : blockCount(blocks), blockLen(length), srcStride(source_gap), dstStride(destination_gap) {}

    okl_ascend::Transfer okl_transfer() const {
        return {blockCount, blockLen * 32, srcStride * 32, dstStride * 32, 0, 0, nullptr, true};
    }

    uint16_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0;
};

/* The length and the gap in global memory count bytes; the gap on the chip counts units of 32 B. */
struct DataCopyExtParams {
#if OKL_EMULATED_ARCH == 3510
    using Gap = int64_t;
#else
    using Gap = uint32_t;
#endif
    DataCopyExtParams() {}
    DataCopyExtParams(uint16_t blocks, uint32_t length, Gap source_gap, Gap destination_gap, uint32_t reserved)
        : blockCount(blocks), blockLen(length), srcStride(source_gap), dstStride(destination_gap), rsv(reserved) {}

    uint16_t blockCount = 1;
    uint32_t blockLen = 0;
    Gap srcStride = 0, dstStride = 0;
    uint32_t rsv = 0;
};

template <class T> struct DataCopyPadExtParams {
    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool fill, uint8_t left, uint8_t right, T value)
        : isPad(fill), leftPadding(left), rightPadding(right), paddingValue(value) {}

    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue = T();
};

template <class T>
void DataCopyPad(const LocalTensor<T> &to, const GlobalTensor<T> &from, const DataCopyExtParams &shape,
                 const DataCopyPadExtParams<T> &pad, OKL_SITE) {
    OKL_TAKES(DataCopyPad, COPIED);
    okl_ascend::copy_in({"DataCopyPad", site}, okl_ascend::type_of<T>, to.okl_local, from.okl_global,
                        {shape.blockCount, shape.blockLen, shape.srcStride, int64_t(shape.dstStride) * 32,
                         pad.leftPadding, pad.rightPadding, pad.isPad ? &pad.paddingValue : nullptr});
}

template <class T>
void DataCopyPad(const GlobalTensor<T> &to, const LocalTensor<T> &from, const DataCopyExtParams &shape, OKL_SITE) {
    OKL_TAKES(DataCopyPad, COPIED);
    okl_ascend::copy_out({"DataCopyPad", site}, okl_ascend::type_of<T>, to.okl_global, from.okl_local,
                         {shape.blockCount, shape.blockLen, int64_t(shape.srcStride) * 32, shape.dstStride});
}

template <class T>
void DataCopy(const LocalTensor<T> &to, const GlobalTensor<T> &from, const DataCopyParams &shape, OKL_SITE) {
    OKL_TAKES(DataCopy, COPIED);
    okl_ascend::copy_in({"DataCopy", site}, okl_ascend::type_of<T>, to.okl_local, from.okl_global,
                        shape.okl_transfer());
}

template <class T>
void DataCopy(const GlobalTensor<T> &to, const LocalTensor<T> &from, const DataCopyParams &shape, OKL_SITE) {
    OKL_TAKES(DataCopy, COPIED);
    okl_ascend::copy_out({"DataCopy", site}, okl_ascend::type_of<T>, to.okl_global, from.okl_local,
                         shape.okl_transfer());
}

template <class T> void DataCopy(const LocalTensor<T> &to, const GlobalTensor<T> &from, uint32_t count, OKL_SITE) {
    OKL_TAKES(DataCopy, COPIED);
    okl_ascend::copy_in({"DataCopy", site}, okl_ascend::type_of<T>, to.okl_local, from.okl_global,
                        {1, int64_t(count * sizeof(T)), 0, 0, 0, 0, nullptr, true});
}

template <class T> void DataCopy(const GlobalTensor<T> &to, const LocalTensor<T> &from, uint32_t count, OKL_SITE) {
    OKL_TAKES(DataCopy, COPIED);
    okl_ascend::copy_out({"DataCopy", site}, okl_ascend::type_of<T>, to.okl_global, from.okl_local,
                         {1, int64_t(count * sizeof(T)), 0, 0, 0, 0, nullptr, true});
}

/* This one runs on the vector unit. */
template <class T> void DataCopy(const LocalTensor<T> &to, const LocalTensor<T> &from, uint32_t count, OKL_SITE) {
    OKL_TAKES(DataCopy, COPIED);
    okl_ascend::copy_within({"DataCopy", site}, to.okl_local, from.okl_local, int64_t(count * sizeof(T)));
}

template <class T> void SetAtomicAdd(OKL_SITE) {
    OKL_TAKES(SetAtomicAdd, ATOMIC);
    okl_ascend::set_atomic({"SetAtomicAdd", site}, okl_ascend::type_of<T>);
}

inline void SetAtomicNone(OKL_SITE) { okl_ascend::set_atomic({"SetAtomicNone", site}, okl_ascend::OTHER); }
inline void DisableDmaAtomic(OKL_SITE) { SetAtomicNone(site); }

} // namespace AscendC

#endif
