/* What the kernels of test_ascend_rules.py start from. */
#include "acl/acl.h"
#include "kernel_operator.h"

using namespace AscendC;

struct Arguments {
    uint8_t *x, *w, *y;
    int64_t count;
};

template <HardEvent event> __aicore__ inline void Sync() {
    TEventID id = GetTPipePtr()->FetchEventID(event);
    SetFlag<event>(id);
    WaitFlag<event>(id);
}

__aicore__ inline void Wait() { PipeBarrier<PIPE_V>(); }
__aicore__ inline void Drain() { PipeBarrier<PIPE_ALL>(); }

template <class T> __aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer((__gm__ T *)address);
    return tensor;
}

template <class T, class U> __aicore__ inline LocalTensor<T> As(LocalTensor<U> tensor) {
    return tensor.template ReinterpretCast<T>();
}

template <class T> __aicore__ inline void Load(LocalTensor<T> to, GlobalTensor<T> from, uint32_t count) {
    DataCopyPad(to, from, {1, uint32_t(count * sizeof(T)), 0, 0, 0}, DataCopyPadExtParams<T>{});
}

template <class T> __aicore__ inline void Store(GlobalTensor<T> to, LocalTensor<T> from, uint32_t count) {
    DataCopyPad(to, from, {1, uint32_t(count * sizeof(T)), 0, 0, 0});
}

/* a and b hold 256 floats of x; c, d, `calc` and `mask` are unwritten. The buffers take 8 KiB. */
struct Rules {
    TPipe pipe;
    TQue<TPosition::VECIN, 1> in;
    TQue<TPosition::VECOUT, 1> out;
    TBuf<TPosition::VECIN> four;
    TBuf<TPosition::VECCALC> other;
    LocalTensor<float> a, b, c, d, calc;
    LocalTensor<uint8_t> mask;
    GlobalTensor<float> x, w, y;
    GM_ADDR raw; // x
    uint32_t block = GetBlockIdx();

    __aicore__ Rules(Arguments arguments)
        : x(Global<float>(arguments.x)), w(Global<float>(arguments.w)), y(Global<float>(arguments.y)),
          raw(arguments.x) {
        pipe.InitBuffer(in, 2, 512);
        pipe.InitBuffer(out, 2, 512);
        pipe.InitBuffer(four, 4096);
        pipe.InitBuffer(other, 2048);
        a = four.Get<float>(256);
        b = four.GetWithOffset<float>(256, 1024);
        c = four.GetWithOffset<float>(256, 2048);
        d = four.Get<uint8_t>()[3072].ReinterpretCast<float>();
        calc = other.Get<float>(256);
        mask = other.Get<uint8_t>()[1024];
        Load(a, x, 256);
        Load(b, x, 256);
        Drain();
    }

    /* Sends a result to global memory, with no doubt about order. */
    __aicore__ void Emit(LocalTensor<float> tensor, uint32_t count) {
        Drain();
        Store(y, tensor, count);
    }
};

/* a and b hold n elements of x and w; c goes to y afterwards. */
template <class T, class Result> struct Calls {
    TPipe pipe;
    TBuf<TPosition::VECIN> first, second;
    TBuf<TPosition::VECOUT> result;
    TBuf<TPosition::VECCALC> scratch;
    LocalTensor<T> a, b, work;
    LocalTensor<Result> c;
    LocalTensor<uint8_t> mask;
    GlobalTensor<T> x;
    GlobalTensor<Result> y;
    uint32_t n, results;

    __aicore__ Calls(Arguments arguments)
        : x(Global<T>(arguments.x)), y(Global<Result>(arguments.y)), n(arguments.count), results(n) {
        pipe.InitBuffer(first, 32768);
        pipe.InitBuffer(second, 32768);
        pipe.InitBuffer(result, 32768);
        pipe.InitBuffer(scratch, 32768);
        a = first.Get<T>(), b = second.Get<T>(), c = result.Get<Result>();
        work = scratch.Get<T>(), mask = scratch.Get<uint8_t>();
        Load(a, x, n);
        Load(b, Global<T>(arguments.w), n);
        Sync<HardEvent::MTE2_V>();
    }

    __aicore__ void Finish() {
        Drain();
        Store(y, c, results);
    }
};

template <class Body> __global__ __vector__ void run_body(Arguments arguments) { Body(arguments).Run(); }

/* y = 2 * x + w, the usual way: every block takes tiles in turn, through double-buffered queues. */
extern "C" __global__ __vector__ void double_buffered(GM_ADDR x, GM_ADDR w, GM_ADDR y, int64_t count) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    constexpr int64_t TILE = 1000;
    TPipe pipe;
    TQue<TPosition::VECIN, 1> xs, ws;
    TQue<TPosition::VECOUT, 1> ys;
    pipe.InitBuffer(xs, 2, TILE * sizeof(float));
    pipe.InitBuffer(ws, 2, TILE * sizeof(float));
    pipe.InitBuffer(ys, 2, TILE * sizeof(float));
    for (int64_t start = GetBlockIdx() * TILE; start < count; start += GetBlockNum() * TILE) {
        uint32_t n = uint32_t(count - start < TILE ? count - start : TILE);
        LocalTensor<float> a = xs.AllocTensor<float>(), b = ws.AllocTensor<float>();
        Load(a, Global<float>(x)[start], n);
        Load(b, Global<float>(w)[start], n);
        xs.EnQue(a);
        ws.EnQue(b);
        a = xs.DeQue<float>();
        b = ws.DeQue<float>();
        LocalTensor<float> c = ys.AllocTensor<float>();
        Muls(c, a, 2.0f, n);
        PipeBarrier<PIPE_V>();
        Add(c, c, b, n);
        ys.EnQue(c);
        xs.FreeTensor(a);
        ws.FreeTensor(b);
        c = ys.DeQue<float>();
        Store(Global<float>(y)[start], c, n);
        ys.FreeTensor(c);
    }
}

#define EXPORTED extern "C" __attribute__((visibility("default")))

extern void (*const kernels[])(Arguments);

/* Gives what a launcher would see of an error. */
EXPORTED const char *launch(int number, int64_t blocks, aclrtStream stream, const Arguments *arguments) {
    if (number < 0)
        OKL_LAUNCH(double_buffered, blocks, stream, arguments->x, arguments->w, arguments->y, arguments->count);
    else
        OKL_LAUNCH(kernels[number], blocks, stream, *arguments);
    return aclrtGetLastError(ACL_RT_THREAD_LEVEL) == ACL_SUCCESS ? nullptr : aclGetRecentErrMsg();
}
