/* Takes the SDK's place under --emulate, and holds every copy to the memory of the call's tensors. */
#include "emulator.h"

#define TOY_LOCAL

static int toy_current, toy_count;
inline int toy_core() { return toy_current; }
inline int toy_cores() { return toy_count; }

inline void toy_read(void *to, const void *from, int bytes) {
    okl_emulator::check_read(from, bytes, "toy_read");
    __builtin_memcpy(to, from, bytes);
}
inline void toy_write(void *to, const void *from, int bytes) {
    okl_emulator::check_write(to, bytes, "toy_write");
    __builtin_memcpy(to, from, bytes);
}
inline void toy_divide(float *to, const float *a, const float *b, int n) {
    for (int lane = 0; lane < n; lane++) to[lane] = a[lane] / b[lane];
}

template <class Argument> void toy_launch(void (*kernel)(Argument), int cores, void * /* stream */, const Argument &argument) {
    auto all_cores = [&] {
        for (toy_count = cores, toy_current = 0; toy_current < cores; toy_current++) kernel(argument);
    };
    okl_emulator::guarded([](void *closure) { (*(decltype(all_cores) *)closure)(); }, &all_cores);
}
inline const char *toy_last_error() { return okl_emulator_has_violation() ? okl_emulator::pending_violation() : 0; }
