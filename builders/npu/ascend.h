/* The tile family's calls in Ascend C, for the vector cores of 910B, 910_93 and 950 chips.
 *
 * Every barrier is written out, so nothing depends on the compiler's automatic synchronisation. */
#ifndef OKL_ASCEND_H
#define OKL_ASCEND_H

#include "acl/acl.h"
#include "kernel_operator.h"

#define OKL_DEVICE __aicore__ inline
#ifdef OKL_OLDER_DRIVER
#define OKL_KERNEL __global__ __aicore__
#else
#define OKL_KERNEL __global__ __vector__
#endif
#ifndef OKL_LAUNCH
#define OKL_LAUNCH(kernel, blocks, stream, argument) kernel<<<blocks, nullptr, stream>>>(argument)
#endif
/* An earlier error on this thread, such as an allocation that was retried, is cleared so as not to be taken for ours. */
#define OKL_START(kernel, blocks, context, launch) \
    (void)aclrtGetLastError(ACL_RT_THREAD_LEVEL);  \
    OKL_LAUNCH(kernel, (uint32_t)(blocks), (aclrtStream)(context)->stream, launch)

#include "primitives.h"

static inline const char *okl_launch_error(okl_context *) {
    if (aclrtGetLastError(ACL_RT_THREAD_LEVEL) == ACL_SUCCESS) return 0;
    const char *message = aclGetRecentErrMsg();
    return message && *message ? message : "the Ascend runtime gave no reason";
}

typedef AscendC::LocalTensor<uint8_t> okl_tile;

OKL_DEVICE okl_tile okl_at(const okl_tile &tile, int32_t bytes) { return tile[(uint32_t)bytes]; }

class okl_chip {
    typedef const okl_tile &tile;
    typedef AscendC::RoundMode rounding;
    typedef AscendC::HardEvent event;

    /* The chip's own bytes. A reduction leaves each row's result in 32 bytes, and may scribble on more. */
    enum { RESULTS = 0, SCRIBBLES = 32 * OKL_MOST_ROWS, MASK = SCRIBBLES + 2048 };

    template <class T> static OKL_DEVICE AscendC::LocalTensor<T> as(tile bytes) { return bytes.ReinterpretCast<T>(); }
    template <class T> static OKL_DEVICE AscendC::GlobalTensor<T> global(int64_t address) {
        AscendC::GlobalTensor<T> tensor;
        tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T *>(address));
        return tensor;
    }
    static OKL_DEVICE void finish() { AscendC::PipeBarrier<PIPE_V>(); }
    template <event Event> OKL_DEVICE void order() {
        const event_t id = static_cast<event_t>(pipe_.FetchEventID(Event));
        AscendC::SetFlag<Event>(id);
        AscendC::WaitFlag<Event>(id);
    }

    /* One copy takes several rows only if they do not overlap, and lie less than 4 GiB apart. */
    static OKL_DEVICE int32_t rows_per_copy(int64_t pitch, int32_t rows, int32_t bytes) {
        return pitch >= bytes && pitch - bytes <= INT32_MAX ? rows : 1;
    }
    static OKL_DEVICE uint32_t blocks_between(int32_t pitch, int32_t bytes) { return (uint32_t)(pitch / 32 - (bytes + 31) / 32); }

    template <class To, class From> static OKL_DEVICE void cast(tile to, tile from, rounding mode, int32_t n) {
        AscendC::Cast(as<To>(to), as<From>(from), mode, (uint32_t)n), finish();
    }

    template <int Test> static OKL_DEVICE constexpr AscendC::CMPMODE comparison() {
        typedef AscendC::CMPMODE mode;
        return Test == OKL_LT ? mode::LT : Test == OKL_LE ? mode::LE : Test == OKL_EQ ? mode::EQ : Test == OKL_GT ? mode::GT : mode::GE;
    }
    /* A comparison silently skips whatever is short of 64 lanes. */
    template <int Test> OKL_DEVICE void compare(tile a, tile b, int32_t n) {
        AscendC::Compare(okl_at(work_, MASK), as<float>(a), as<float>(b), comparison<Test>(), (uint32_t)(n + 63) / 64 * 64);
    }
    template <int Test> OKL_DEVICE void compare(tile a, float b, int32_t n) {
        AscendC::CompareScalar(okl_at(work_, MASK), as<float>(a), b, comparison<Test>(), (uint32_t)(n + 63) / 64 * 64);
    }
    OKL_DEVICE void select(tile to, tile x, tile y, int32_t n) {
        AscendC::Select(as<float>(to), okl_at(work_, MASK), as<float>(x), as<float>(y), AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, (uint32_t)n);
    }
    OKL_DEVICE void select(tile to, tile x, float y, int32_t n) {
        AscendC::Select(as<float>(to), okl_at(work_, MASK), as<float>(x), y, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, (uint32_t)n);
    }
    static OKL_DEVICE void gather(tile to, tile from, tile byte_offsets, uint32_t first_byte, int32_t n) {
        AscendC::Gather(as<int32_t>(to), as<int32_t>(from), as<uint32_t>(byte_offsets), first_byte, (uint32_t)n), finish();
    }

    AscendC::TPipe pipe_;
    AscendC::TQue<AscendC::TPosition::VECIN, 2> loads_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> stores_, single_;
    AscendC::TBuf<AscendC::TPosition::VECCALC> buffer_;
    okl_tile work_;

  public:
    OKL_DEVICE okl_chip(int32_t load_bytes, int32_t store_bytes, int32_t work_bytes) {
        pipe_.InitBuffer(loads_, 2, (uint32_t)load_bytes);
        pipe_.InitBuffer(stores_, 2, (uint32_t)store_bytes);
        pipe_.InitBuffer(single_, 1, 32);
        pipe_.InitBuffer(buffer_, (uint32_t)work_bytes);
        work_ = buffer_.Get<uint8_t>();
    }

    OKL_DEVICE int32_t core() const { return (int32_t)AscendC::GetBlockIdx(); }
    OKL_DEVICE int32_t cores() const { return (int32_t)AscendC::GetBlockNum(); }
    OKL_DEVICE okl_tile work() const { return work_; }

    OKL_DEVICE okl_tile begin_loads() { return loads_.AllocTensor<uint8_t>(); }
    OKL_DEVICE void load(tile to, int32_t to_pitch, int64_t from, int64_t from_pitch, int32_t rows, int32_t bytes) {
        const int32_t together = rows_per_copy(from_pitch, rows, bytes);
        const AscendC::DataCopyExtParams shape((uint16_t)together, (uint32_t)bytes, together > 1 ? (uint32_t)(from_pitch - bytes) : 0,
                                               together > 1 ? blocks_between(to_pitch, bytes) : 0, 0);
        const AscendC::DataCopyPadExtParams<uint8_t> no_padding(false, 0, 0, 0);
        for (int32_t row = 0; row < rows; row += together)
            AscendC::DataCopyPad(okl_at(to, row * to_pitch), global<uint8_t>(from + row * from_pitch), shape, no_padding);
    }
    OKL_DEVICE void end_loads(okl_tile &buffer) { loads_.EnQue(buffer); }
    OKL_DEVICE okl_tile await_loads() { return loads_.DeQue<uint8_t>(); }
    OKL_DEVICE void release_loads(okl_tile &buffer) { loads_.FreeTensor(buffer); }

    OKL_DEVICE okl_tile begin_stores() { return stores_.AllocTensor<uint8_t>(); }
    OKL_DEVICE void send_stores(okl_tile &buffer) {
        stores_.EnQue(buffer);
        buffer = stores_.DeQue<uint8_t>();
        AscendC::PipeBarrier<PIPE_MTE3>(); /* these may go where the last ones did */
    }
    OKL_DEVICE void store(int64_t to, int64_t to_pitch, tile from, int32_t from_pitch, int32_t rows, int32_t bytes) {
        const int32_t together = rows_per_copy(to_pitch, rows, bytes);
        const AscendC::DataCopyExtParams shape((uint16_t)together, (uint32_t)bytes, together > 1 ? blocks_between(from_pitch, bytes) : 0,
                                               together > 1 ? (uint32_t)(to_pitch - bytes) : 0, 0);
        for (int32_t row = 0; row < rows; row += together)
            AscendC::DataCopyPad(global<uint8_t>(to + row * to_pitch), okl_at(from, row * from_pitch), shape);
    }
    OKL_DEVICE void store_add(int64_t to, tile from, int32_t n) {
        AscendC::SetAtomicAdd<float>();
        AscendC::DataCopyPad(global<float>(to), as<float>(from), AscendC::DataCopyExtParams((uint16_t)1, (uint32_t)n * 4, 0, 0, 0));
        AscendC::SetAtomicNone();
    }
    OKL_DEVICE void end_stores(okl_tile &buffer) { stores_.FreeTensor(buffer); }

    OKL_DEVICE void begin_scalar() { order<event::V_S>(); }
    OKL_DEVICE void end_scalar() { order<event::S_V>(); }
    template <class T> OKL_DEVICE T get(tile from, int32_t lane) { return as<T>(from).GetValue((uint32_t)lane); }
    template <class T> OKL_DEVICE void set(tile to, int32_t lane, T value) { as<T>(to).SetValue((uint32_t)lane, value); }
    template <class T> OKL_DEVICE T peek(int64_t address) { return global<T>(address).GetValue(0); }

    /* By a copy, as a scalar write would take its whole cache line along, over other cores' results. */
    template <class T> OKL_DEVICE void poke(int64_t address, T value) {
        okl_tile place = single_.AllocTensor<uint8_t>();
        set<T>(place, 0, value);
        order<event::S_MTE3>();
        AscendC::PipeBarrier<PIPE_MTE3>();
        store(address, 0, place, 0, 1, sizeof(T));
        order<event::MTE3_S>();
        single_.FreeTensor(place);
    }

#define OKL_BINARY(name, call)                                                 \
    template <class T> OKL_DEVICE void name(tile to, tile a, tile b, int32_t n) { \
        AscendC::call(as<T>(to), as<T>(a), as<T>(b), n), finish();             \
    }
    OKL_BINARY(add, Add)
    OKL_BINARY(sub, Sub)
    OKL_BINARY(mul, Mul)
    OKL_BINARY(maximum, Max)
    OKL_BINARY(minimum, Min)
#undef OKL_BINARY
    template <class T> OKL_DEVICE void add_scalar(tile to, tile a, T b, int32_t n) { AscendC::Adds(as<T>(to), as<T>(a), b, n), finish(); }
    template <class T> OKL_DEVICE void mul_scalar(tile to, tile a, T b, int32_t n) { AscendC::Muls(as<T>(to), as<T>(a), b, n), finish(); }
    template <class T> OKL_DEVICE void fill(tile to, T value, int32_t n) { AscendC::Duplicate(as<T>(to), value, n), finish(); }
    OKL_DEVICE void move(tile to, tile from, int32_t n) { add_scalar<int32_t>(to, from, 0, n); }

    OKL_DEVICE void div(tile to, tile a, tile b, int32_t n) { AscendC::Div(as<float>(to), as<float>(a), as<float>(b), n), finish(); }
    OKL_DEVICE void abs(tile to, tile x, int32_t n) { AscendC::Abs(as<float>(to), as<float>(x), n), finish(); }
    OKL_DEVICE void sqrt(tile to, tile x, int32_t n) { AscendC::Sqrt(as<float>(to), as<float>(x), n), finish(); }
    OKL_DEVICE void exp(tile to, tile x, int32_t n) { AscendC::Exp(as<float>(to), as<float>(x), n), finish(); }
    OKL_DEVICE void log(tile to, tile x, int32_t n) { AscendC::Ln(as<float>(to), as<float>(x), n), finish(); }
    OKL_DEVICE void round(tile to, tile x, int32_t n) { cast<float, float>(to, x, rounding::CAST_RINT, n); }
    OKL_DEVICE void floor(tile to, tile x, int32_t n) { cast<float, float>(to, x, rounding::CAST_FLOOR, n); }

    OKL_DEVICE void bit_and(tile to, tile a, tile b, int32_t n) { AscendC::And(as<uint16_t>(to), as<uint16_t>(a), as<uint16_t>(b), 2 * n), finish(); }
    OKL_DEVICE void bit_or(tile to, tile a, tile b, int32_t n) { AscendC::Or(as<uint16_t>(to), as<uint16_t>(a), as<uint16_t>(b), 2 * n), finish(); }
    OKL_DEVICE void shift_left(tile to, tile x, int32_t bits, int32_t n) { /* unsigned, so that the sign is just another bit */
        AscendC::ShiftLeft(as<uint32_t>(to), as<uint32_t>(x), (uint32_t)bits, n), finish();
    }
    OKL_DEVICE void shift_right(tile to, tile x, int32_t bits, int32_t n) { AscendC::ShiftRight(as<int32_t>(to), as<int32_t>(x), bits, n), finish(); }

    /* CreateVecIndex writes its first lanes from the scalar unit, and in some releases by way of a float. */
    OKL_DEVICE void count_up(tile to, int32_t first, int32_t n) {
        begin_scalar();
        AscendC::CreateVecIndex(as<int32_t>(to), (int32_t)0, (uint32_t)n), finish();
        if (first) add_scalar<int32_t>(to, to, first, n);
    }

    template <int Test, class Right, class Otherwise>
    OKL_DEVICE void choose(tile to, tile left, const Right &right, tile chosen, const Otherwise &otherwise, int32_t n) {
        compare<Test>(left, right, n), finish();
        select(to, chosen, otherwise, n), finish();
    }

    template <int Dtype> OKL_DEVICE void to_float(tile to, tile from, tile spare, int32_t n) {
        if constexpr (Dtype == OKL_INT8) cast<half, int8_t>(spare, from, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_UINT8) cast<half, uint8_t>(spare, from, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_INT8 || Dtype == OKL_UINT8) cast<float, half>(to, spare, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_FLOAT16) cast<float, half>(to, from, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_BFLOAT16) cast<float, bfloat16_t>(to, from, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_INT16) cast<float, int16_t>(to, from, rounding::CAST_NONE, n);
        if constexpr (Dtype == OKL_INT32) cast<float, int32_t>(to, from, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_INT64) cast<float, int64_t>(to, from, rounding::CAST_RINT, n);
    }

    template <int Dtype> OKL_DEVICE void from_float(tile to, tile from, tile spare, int32_t n) {
        if constexpr (Dtype == OKL_INT8 || Dtype == OKL_UINT8) cast<half, float>(spare, from, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_INT8) cast<int8_t, half>(to, spare, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_UINT8) cast<uint8_t, half>(to, spare, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_FLOAT16) cast<half, float>(to, from, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_BFLOAT16) cast<bfloat16_t, float>(to, from, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_INT16) cast<int16_t, float>(to, from, rounding::CAST_RINT, n);
        if constexpr (Dtype == OKL_INT32) cast<int32_t, float>(to, from, rounding::CAST_TRUNC, n);
        if constexpr (Dtype == OKL_INT64) cast<int64_t, float>(to, from, rounding::CAST_TRUNC, n);
    }

    template <int Fold> OKL_DEVICE void reduce(tile to, tile from, const okl_span &span) {
        const AscendC::LocalTensor<float> scribbles = as<float>(okl_at(work_, SCRIBBLES));
        for (int32_t row = 0; row < span.rows; row++) {
            const AscendC::LocalTensor<float> result = as<float>(okl_at(work_, RESULTS + 32 * row));
            const AscendC::LocalTensor<float> values = as<float>(okl_at(from, 4 * row * span.pitch));
            if constexpr (Fold == OKL_SUM) AscendC::ReduceSum(result, values, scribbles, span.columns);
            if constexpr (Fold == OKL_AMAX) AscendC::ReduceMax(result, values, scribbles, span.columns, false);
            if constexpr (Fold == OKL_AMIN) AscendC::ReduceMin(result, values, scribbles, span.columns, false);
            finish();
        }
        begin_scalar();
        for (int32_t row = 0; row < span.rows; row++) set<float>(to, row, get<float>(work_, RESULTS / 4 + 8 * row));
        end_scalar();
    }

    OKL_DEVICE void spread(tile to, tile from, const okl_span &span) {
        begin_scalar();
        for (int32_t row = 0; row < span.rows; row++) {
            const int32_t bits = get<int32_t>(from, row);
            end_scalar();
            AscendC::Duplicate(as<int32_t>(okl_at(to, 4 * row * span.pitch)), bits, span.pitch);
        }
        finish();
    }

    OKL_DEVICE void unzip(tile even, tile odd, tile from, tile spare, int32_t n) {
        count_up(spare, 0, n), shift_left(spare, spare, 3, n);
        gather(even, from, spare, 0, n), gather(odd, from, spare, 4, n);
    }

    /* With the halves side by side, lane i comes from byte 4 * (i / 2) + 4 * n * (i % 2). */
    OKL_DEVICE void zip(tile to, tile even, tile odd, tile halves, tile offsets, int32_t n) {
        count_up(offsets, 0, 2 * n), shift_right(halves, offsets, 1, 2 * n);
        mul_scalar<int32_t>(offsets, offsets, 4 * n, 2 * n), mul_scalar<int32_t>(halves, halves, 4 - 8 * n, 2 * n);
        add<int32_t>(offsets, offsets, halves, 2 * n);
        move(halves, even, n), move(okl_at(halves, 4 * n), odd, n);
        gather(to, halves, offsets, 0, 2 * n);
    }
};

#endif
