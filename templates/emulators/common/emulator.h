/* What every emulator shares: a map of device memory, the first violation, settings and 16-bit floats.
 *
 * Kernels include this, so it includes no C++ library header. */
#ifndef OKL_EMULATOR_H
#define OKL_EMULATOR_H

#include <stddef.h>
#include <stdint.h>

#define OKL_EMULATOR_API __attribute__((visibility("default")))

enum { OKL_EMULATOR_READABLE = 1, OKL_EMULATOR_WRITABLE = 2, OKL_EMULATOR_UNWRITTEN = 4 };

#ifdef __cplusplus
extern "C" {
#endif

/* Declares device memory. Ranges may overlap: an access needs one range that permits all of it. */
OKL_EMULATOR_API void okl_emulator_allow(const void *address, int64_t bytes, int32_t flags);
/* Drops the ranges that start at this address, or every range for NULL. */
OKL_EMULATOR_API void okl_emulator_forget(const void *address);

/* Gives 1 and the first violation as "rule: message", and clears it; or gives 0. */
OKL_EMULATOR_API int32_t okl_emulator_take_violation(char *text, int64_t size);
OKL_EMULATOR_API int32_t okl_emulator_has_violation(void);

/* Settings and counters. "launches" counts the launches. */
OKL_EMULATOR_API void okl_emulator_set(const char *name, int64_t value);
OKL_EMULATOR_API int64_t okl_emulator_get(const char *name, int64_t otherwise);

#ifdef __cplusplus
}

namespace okl_emulator {

/* Records "rule: message", unless an earlier violation is pending, and throws out of the launch. */
[[noreturn]] OKL_EMULATOR_API void violate(const char *rule, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* These two belong inside a launch. Their rules are global-bounds, read-only, write-only and unwritten. */
OKL_EMULATOR_API void check_read(const void *address, int64_t bytes, const char *who);
OKL_EMULATOR_API void check_write(const void *address, int64_t bytes, const char *who);
/* Whether any of these bytes are writable. Those that are not need no check for races. */
OKL_EMULATOR_API bool may_change(const void *address, int64_t bytes);

/* Runs a launch and catches what `violate` throws. Launches from several threads take turns. */
OKL_EMULATOR_API void guarded(void (*body)(void *), void *argument);

/* The pending violation, left pending, or "". The text lasts until this thread asks again. */
OKL_EMULATOR_API const char *pending_violation();

/* Narrowing rounds ties to even and overflows to infinity. */
OKL_EMULATOR_API float from_half(uint16_t bits);
OKL_EMULATOR_API uint16_t to_half(float value);
OKL_EMULATOR_API float from_bfloat16(uint16_t bits);
OKL_EMULATOR_API uint16_t to_bfloat16(float value);

} // namespace okl_emulator
#endif

#endif
