"""Each rule of the SDAA and BANG emulators catches a planted violation, and lets the mended kernel through."""

import ctypes
import subprocess

import numpy as np
import pytest

from opkiln._backend import emulation
from opkiln.backend import shipped_emulator

pytestmark = pytest.mark.emulated

READABLE, WRITABLE, UNWRITTEN = 1, 2, 4
BYTES = 256

# Each kernel copies x to y through the tile t, unless `bad`.
SDAA_PRELUDE = """
#include <simd.h>
using namespace sdaa;
struct Tile {
    char *bytes;
    Tile(size_t size) : bytes((char *)malloc(size)) {}
    ~Tile() { if (bytes) free(bytes); }
};
#define BEGIN(size) if (threadIdx != 31) return; \\
    Tile held(size); char *t = held.bytes; MemcpyHandle h, other; floatv16 v
#define IN memcpy(t, x, 256)
#define OUT memcpy(y, t, 256)
#define START_IN memcpy_async(t, x, 256, MemcpyGlobalToSpm, h)
#define START_OUT memcpy_async(y, t, 256, MemcpySpmToGlobal, h)
#define WAIT memcpy_wait(h)
#define LAUNCH(kernel, argument) OKL_LAUNCH(kernel, 0, argument)
#define LAST_ERROR sdaaGetErrorString(sdaaGetLastError())
"""
BANG_PRELUDE = """
#include <mlu.h>
#include <cnrt.h>
__nram__ __attribute__((aligned(128))) char nram[NRAM_BYTES];
#define BEGIN(size) if (taskId != 2) return; char *t = nram + sizeof nram - 512; float *f = (float *)t
#define IN __memcpy(t, x, 256, GDRAM2NRAM)
#define OUT __memcpy(y, t, 256, NRAM2GDRAM)
#define START_IN __memcpy_async(t, x, 256, GDRAM2NRAM)
#define START_OUT __memcpy_async(y, t, 256, NRAM2GDRAM)
#define WAIT __sync()
#define LAUNCH(kernel, argument) OKL_LAUNCH(kernel, (cnrtDim3_t{3, 1, 1}), 0, argument)
#define LAST_ERROR cnrtGetErrorStr(cnrtGetLastError())
"""
SHARED = {
    "read past a tensor": ("global-bounds", "x += 4 * bad; IN; OUT;"),
    "write past a tensor": ("global-bounds", "IN; y += 4 * bad; OUT;"),
    "late read past a tensor": ("global-bounds", "x -= 4 * bad; START_IN; WAIT; OUT;"),
    "late write past a tensor": ("global-bounds", "IN; y -= 4 * bad; START_OUT; WAIT;"),
    "write to an input": ("read-only", "IN; if (bad) y = x; OUT;"),
    "read of a new result": ("unwritten", "if (bad) x = y; IN; OUT;"),
    "copy past the scratchpad": ("scratchpad-bounds", "t += 256 + 64 * bad; IN; OUT;"),
    "copy out before the wait": ("missing-wait", "START_IN; if (!bad) WAIT; OUT; WAIT;"),
    "refill before the wait": ("missing-wait", "IN; START_OUT; if (!bad) WAIT; IN; WAIT;"),
    "scalar write before the wait": ("missing-wait", "IN; START_OUT; if (!bad) WAIT; t[9] ^= 1; WAIT;"),
    "read back before the wait": ("unwritten", "IN; START_OUT; if (!bad) WAIT; x = y; t += 256; IN; WAIT;"),
    "no last wait": ("missing-wait", "IN; START_OUT; if (!bad) WAIT;"),
    "fresh scratchpad": ("garbage", "if (!bad) IN; OUT;"),
    "scalar read before the wait": (
        "garbage",
        "IN; START_IN; if (!bad) WAIT; for (int n = 0; n < 256; n++) t[256 + n] = t[n]; WAIT; t += 256; OUT;",
    ),
}
PLANTED = {
    "sdaa": SHARED
    | {
        "too large": ("capacity", "BEGIN(240640 + bad); IN; OUT;"),
        "no free": ("leak", "IN; OUT; if (bad) held.bytes = 0;"),
        "scalar write past the scratchpad": ("scratchpad-bounds", "IN; OUT; t[511 + bad] = 0;"),
        "vector past the scratchpad": ("scratchpad-bounds", "IN; OUT; simd_load(v, (float *)t + 112 + 16 * bad);"),
        "unaligned load": ("alignment", "IN; OUT; simd_load(v, (float *)t + 8 * bad);"),
        "unaligned store": ("alignment", "IN; OUT; simd_store(simd_stretch(1), (int *)t + 8 * bad);"),
        "unaligned copy": ("alignment", "t += 4 - 2 * bad; START_IN; WAIT; OUT;"),
        "half a word": ("alignment", "memcpy_async(t, x, 256 - 2 * bad, MemcpyGlobalToSpm, h); WAIT; OUT;"),
        "wrong handle": (
            "missing-wait",
            "START_IN; memcpy_wait(bad ? other : h); simd_load(v, (float *)t); WAIT; OUT;",
        ),
    },
    "bang": SHARED
    | {
        "vector past the scratchpad": ("scratchpad-bounds", "IN; OUT; __bang_abs(f, f, 128 + bad);"),
        "unaligned vector": ("alignment", "IN; OUT; __bang_abs(f + bad, f + bad, 8);"),
        "no elements": ("count", "IN; OUT; __bang_abs(f, f, 1 - bad);"),
        "partial overlap": ("overlap", "IN; OUT; __bang_abs(f + 16 - 8 * bad, f, 16);"),
        "widening in place": ("overlap", "IN; OUT; __bang_half2float(f + 64 * !bad, (half *)t, 16);"),
        "overlapping rows": ("overlap", "__memcpy(t, x, 128, GDRAM2NRAM, 128 - bad, 128, 1); OUT;"),
        "vector before the wait": ("missing-wait", "START_IN; if (!bad) WAIT; __bang_sum(f, 64); WAIT; OUT;"),
        "store during a vector call": ("missing-wait", "IN; __bang_abs(f, f, 64); if (!bad) WAIT; START_OUT; WAIT;"),
        "load during a vector call": ("missing-wait", "__bang_sum(f, 64); if (!bad) WAIT; START_IN; WAIT; OUT;"),
    },
}


def build(folder, emulator, bodies, nram_bytes=4096):
    lines = [SDAA_PRELUDE if emulator == "sdaa" else BANG_PRELUDE, "struct Arguments { char *x, *y; int bad; };"]
    for number, body in enumerate(bodies):
        body = body if body.startswith("BEGIN") else f"BEGIN(512); {body}"
        lines.append(f"void kernel{number}(Arguments given) {{ auto [x, y, bad] = given; {body} }}")
        lines.append(
            f'extern "C" const char *launch{number}(char *x, char *y, int bad) '
            f"{{ LAUNCH(kernel{number}, (Arguments{{x, y, bad}})); return LAST_ERROR; }}"
        )
    (folder / "kernels.cpp").write_text("\n".join(lines))
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wno-psabi", "-D__BANG_ARCH__=592", "-D__MLU_NRAM_SIZE__=512"]
    flags += [f"-DNRAM_BYTES={nram_bytes}", *(f"-I{shipped_emulator(name)}" for name in ("common", emulator))]
    subprocess.run(["g++", *flags, "kernels.cpp", "-o", "kernels.so"], cwd=folder, check=True)
    return emulation.runtime(shipped_emulator(emulator)), ctypes.CDLL(str(folder / "kernels.so"))


def outcome(built, number, bad):
    """The rule that was broken, "garbage" if y is all NaN, or None if it is x."""
    runtime, library = built
    x, y = np.arange(BYTES // 4, dtype=np.float32), np.zeros(BYTES // 4, np.float32)
    addresses = [ctypes.c_void_p(each.ctypes.data) for each in (x, y)]
    for address, flags in zip(addresses, (READABLE, READABLE | WRITABLE | UNWRITTEN), strict=True):
        runtime.okl_emulator_allow(address, ctypes.c_int64(BYTES), flags)
    launch = library[f"launch{number}"]
    launch.restype = ctypes.c_char_p
    reported = launch(*addresses, bad).decode()
    runtime.okl_emulator_forget(None)
    assert runtime.okl_emulator_take_violation(None, ctypes.c_int64(0)) == bool(reported)
    if reported:
        return reported.partition(":")[0]
    if np.isnan(y).all():
        return "garbage"
    np.testing.assert_array_equal(y, x)
    return None


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return {
        name: build(tmp_path_factory.mktemp(name), name, [body for _, body in planted.values()])
        for name, planted in PLANTED.items()
    }


@pytest.mark.parametrize(("emulator", "fault"), [(name, fault) for name in PLANTED for fault in PLANTED[name]])
def test_a_planted_violation_is_caught(built, emulator, fault):
    number = list(PLANTED[emulator]).index(fault)
    assert outcome(built[emulator], number, bad=False) is None
    assert outcome(built[emulator], number, bad=True) == PLANTED[emulator][fault][0]


@pytest.mark.parametrize(("extra", "rule"), [(0, None), (128, "capacity")])
def test_nram_is_held_to_the_targets_size(tmp_path, extra, rule):
    assert outcome(build(tmp_path, "bang", ["IN; OUT;"], 384 * 1024 + extra), 0, bad=False) == rule
