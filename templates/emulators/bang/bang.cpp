#include "mlu.h"

#include <cmath>
#include <functional>
#include <limits>

#include "cnrt.h"
#include "scratchpad.hpp"

namespace {

/* The chips ask only that of an element. Kernels keep to more, and are held to it. */
constexpr size_t ALIGNMENT = 32;

Scratchpad scratchpad;
int current_task, task_count;

/* For each block of ALIGNMENT bytes, what vector calls have done there since the last __sync. */
std::vector<char> busy;
bool any_busy;

void use(const void *address, int n, size_t size, Scratchpad::Access access, const char *who) {
    if (n < 1) violate("count", "%s is given %d elements", who, n);
    scratchpad.check(address, n * size, ALIGNMENT, access, who);
    const size_t first = scratchpad.offset(address);
    char *const block = busy.data() + first / ALIGNMENT;
    for (size_t number = 0; number * ALIGNMENT < n * size; number++) block[number] |= access;
    any_busy = true;
}

void require_idle(const void *address, size_t bytes, bool inwards) {
    const size_t first = scratchpad.offset(address);
    for (size_t block = first / ALIGNMENT; any_busy && block * ALIGNMENT < first + bytes; block++)
        if (busy[block] & (inwards ? Scratchpad::READ | Scratchpad::WRITE : Scratchpad::WRITE))
            violate("missing-wait", "__memcpy_async starts at offset %zu with no __sync since a vector call used it", first);
}

template <class To, class From> void use_input(const To *to, const From *from, int n, const char *who) {
    use(from, n, sizeof(From), Scratchpad::READ, who);
    const uintptr_t result = uintptr_t(to), input = uintptr_t(from);
    const bool is_in_place = result == input && sizeof(To) == sizeof(From);
    if (!is_in_place && result < input + n * sizeof(From) && input < result + n * sizeof(To))
        violate("overlap", "the result of %s covers part of an input", who);
}

template <class To, class Function, class... From> void each_lane(const char *who, To *to, int n, Function function, const From *...from) {
    (use_input(to, from, n, who), ...);
    use(to, n, sizeof(To), Scratchpad::WRITE, who);
    for (int lane = 0; lane < n; lane++) to[lane] = function(from[lane]...);
}

template <class T> T saturated(float x) {
    typedef std::numeric_limits<T> limits;
    return x != x ? 0 : x >= float(limits::max()) ? limits::max() : x <= float(limits::min()) ? limits::min() : T(x);
}

void require_whole(int position, const char *who) {
    if (position) violate("emulator", "%s is emulated only for a position of 0", who);
}

/* What the chips do with NaN here is undocumented, so nothing may rely on it: it is passed over. */
template <class Better> void extreme(const char *who, float *to, const float *x, int n, Better better) {
    use(x, n, sizeof *x, Scratchpad::READ, who), use(to, 2, sizeof *to, Scratchpad::WRITE, who);
    int32_t best = 0;
    for (int lane = 1; lane < n; lane++)
        if (better(x[lane], x[best]) || x[best] != x[best]) best = lane;
    to[0] = x[best];
    std::memcpy(to + 1, &best, sizeof best);
}

template <class Copy> void each_row(const char *who, void *to, const void *from, int bytes, int to_pitch, int from_pitch, int more, Copy copy) {
    if (bytes < 1 || more < 0 || more > 65535) violate("count", "%s is given %d B and %d more rows", who, bytes, more);
    if (more && to_pitch < bytes) violate("overlap", "%s writes rows of %d B that are %d B apart", who, bytes, to_pitch);
    for (int64_t row = 0; row <= more; row++) copy(static_cast<char *>(to) + row * to_pitch, static_cast<const char *>(from) + row * from_pitch);
}

} // namespace

void okl_bang::run(void (*body)(void *), void *argument, cnrtDim3_t tasks, cnrtQueue_t queue, Nram nram) {
    auto all_tasks = [&] {
        const size_t bytes = size_t(nram.end - nram.start);
        okl_emulator_set("stream", int64_t(intptr_t(queue)));
        if (bytes > nram.capacity) violate("capacity", "the kernel has %zu B of NRAM, and a core has %zu B", bytes, nram.capacity);
        task_count = int(tasks.x * tasks.y * tasks.z);
        if (task_count < 1) violate("count", "a launch has no tasks");
        for (current_task = 0; current_task < task_count; current_task++) {
            scratchpad.begin(nram.start, bytes);
            busy.assign(bytes / ALIGNMENT + 1, 0);
            body(argument);
            scratchpad.end();
        }
    };
    okl_emulator::guarded([](void *closure) { (*static_cast<decltype(all_tasks) *>(closure))(); }, &all_tasks);
}

int okl_bang::task() { return current_task; }
int okl_bang::tasks() { return task_count; }

void __memcpy(void *to, const void *from, int bytes, mluMemcpyDirection_t direction, int to_pitch, int from_pitch, int more) {
    each_row("__memcpy", to, from, bytes, to_pitch, from_pitch, more, [&](char *row_to, const char *row_from) {
        if (direction != NRAM2NRAM) return scratchpad.copy(row_to, row_from, size_t(bytes), direction == GDRAM2NRAM, "__memcpy");
        scratchpad.check(row_from, size_t(bytes), 1, Scratchpad::READ, "__memcpy");
        scratchpad.check(row_to, size_t(bytes), 1, Scratchpad::WRITE, "__memcpy");
        std::memmove(row_to, row_from, size_t(bytes));
    });
}

void __memcpy_async(void *to, const void *from, int bytes, mluMemcpyDirection_t direction, int to_pitch, int from_pitch, int more) {
    if (direction == NRAM2NRAM) violate("emulator", "__memcpy_async is not emulated within NRAM");
    const bool inwards = direction == GDRAM2NRAM;
    each_row("__memcpy_async", to, from, bytes, to_pitch, from_pitch, more, [&](char *row_to, const char *row_from) {
        scratchpad.start_copy(row_to, row_from, size_t(bytes), inwards, nullptr, "__memcpy_async");
        require_idle(inwards ? row_to : row_from, size_t(bytes), inwards);
    });
}

void __sync() noexcept {
    scratchpad.wait(nullptr);
    if (any_busy) std::fill(busy.begin(), busy.end(), 0);
    any_busy = false;
}

void __bang_atomic_reduce_add(float *to, const float *from, int n) {
    scratchpad.check(from, 4 * size_t(n), ALIGNMENT, Scratchpad::READ, __func__);
    okl_emulator::check_read(to, 4 * int64_t(n), __func__), okl_emulator::check_write(to, 4 * int64_t(n), __func__);
    for (int lane = 0; lane < n; lane++) to[lane] += from[lane];
}

#define UNARY(name, To, From, value) \
    void name(To *to, const From *from, int n) { each_lane(#name, to, n, [](From x) { return To value; }, from); }
#define BINARY(name, T, value) \
    void name(T *to, const T *first, const T *second, int n) { each_lane(#name, to, n, [](T a, T b) { return T(value); }, first, second); }
#define WITH_SCALAR(name, T, value) \
    void name(T *to, const T *first, T b, int n) { each_lane(#name, to, n, [b](T a) { return T(value); }, first); }
#define FIXED_POINT(name, To, From, value)                        \
    void name(To *to, const From *from, int n, int position) {    \
        require_whole(position, #name);                           \
        each_lane(#name, to, n, [](From x) { return value; }, from); \
    }
#define ARITHMETIC(T, W)                            \
    BINARY(__bang_add, T, W(a) + W(b))              \
    BINARY(__bang_sub, T, W(a) - W(b))              \
    BINARY(__bang_mul, T, W(a) * W(b))              \
    WITH_SCALAR(__bang_add_scalar, T, W(a) + W(b))  \
    WITH_SCALAR(__bang_mul_scalar, T, W(a) * W(b))  \
    void __bang_write_value(T *to, int n, T value) { each_lane(__func__, to, n, [value] { return value; }); }

ARITHMETIC(float, float)
ARITHMETIC(int32_t, uint32_t)
BINARY(__bang_div, float, a / b)
BINARY(__bang_lt, float, a < b)
BINARY(__bang_le, float, a <= b)
BINARY(__bang_eq, float, a == b)
WITH_SCALAR(__bang_lt_scalar, float, a < b)
WITH_SCALAR(__bang_le_scalar, float, a <= b)
WITH_SCALAR(__bang_eq_scalar, float, a == b)
WITH_SCALAR(__bang_gt_scalar, float, a > b)
WITH_SCALAR(__bang_ge_scalar, float, a >= b)
BINARY(__bang_band, int8_t, a & b)
BINARY(__bang_bor, int8_t, a | b)
UNARY(__bang_bnot, int8_t, int8_t, (~x))
UNARY(__bang_abs, float, float, (std::fabs(x)))
UNARY(__bang_sqrt, float, float, (std::sqrt(x)))
UNARY(__bang_pow2, float, float, (std::exp2(x)))
UNARY(__bang_log2, float, float, (std::log2(x)))
UNARY(__bang_floor, float, float, (std::floor(x)))
UNARY(__bang_half2float, float, half, (okl_emulator::from_half(x.bits)))
UNARY(__bang_bfloat162float, float, bfloat16_t, (okl_emulator::from_bfloat16(x.bits)))
UNARY(__bang_float2half_rn, half, float, {okl_emulator::to_half(x)})
UNARY(__bang_float2bfloat16_rn, bfloat16_t, float, {okl_emulator::to_bfloat16(x)})
FIXED_POINT(__bang_int82float, float, int8_t, float(x))
FIXED_POINT(__bang_int322float_rn, float, int32_t, float(x))
FIXED_POINT(__bang_float2int8_rd, int8_t, float, saturated<int8_t>(std::round(x)))
FIXED_POINT(__bang_float2int32_tz, int32_t, float, saturated<int32_t>(x))

void __bang_move(void *to, const void *from, int bytes) {
    each_lane(__func__, static_cast<char *>(to), bytes, [](char x) { return x; }, static_cast<const char *>(from));
}

float __bang_sum(const float *x, int n) {
    use(x, n, sizeof *x, Scratchpad::READ, __func__);
    float sums[32] = {}, sum = 0; // as many as the vector unit has lanes
    for (int lane = 0; lane < n; lane++) sums[lane % 32] += x[lane];
    for (float part : sums) sum += part;
    return sum;
}

void __bang_argmax(float *to, const float *x, int n) { extreme(__func__, to, x, n, std::greater<float>()); }
void __bang_argmin(float *to, const float *x, int n) { extreme(__func__, to, x, n, std::less<float>()); }
