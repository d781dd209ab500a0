"""Builds snippets of Ascend C against the emulator, and launches them."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
EMULATORS = HERE.parents[1] / "templates" / "emulators"
COMPILER = ["g++", "-std=c++17", "-fPIC", "-Wall", "-Wextra", f"-I{EMULATORS}/common", f"-I{EMULATORS}/ascend"]
READABLE, WRITABLE, UNWRITTEN = 1, 2, 4


def variant(snippet, *, broken):
    """In a snippet, `[[wrong ~~ right]]` marks what is planted and what mends it."""
    return re.sub(r"\[\[(.*?)~~(.*?)\]\]", r"\1" if broken else r"\2", snippet, flags=re.DOTALL)


def kernel_source(kernels):
    """Kernels are pairs of a base in ascend_bench.h and a body. Kernel i is on line i + 2."""
    lines = [f'#include "{HERE}/ascend_bench.h"']
    for number, (base, body) in enumerate(kernels):
        finish = "Finish();" if base.startswith("Calls") else ""
        members = f"using {base}::{base.split('<')[0]}; void Run() {{ {' '.join(body.split())} {finish} }}"
        lines.append(f"struct K{number} : {base} {{ {members} }};")
    table = ", ".join(f"run_body<K{number}>" for number in range(len(kernels)))
    return "\n".join([*lines, f"void (*const kernels[])(Arguments) = {{{table}}};", ""])


def compile_all(commands):
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda line: subprocess.run(line, capture_output=True, text=True), commands):
            assert done.returncode == 0 and not done.stderr, done.stderr


def build(folder, kernels_by_arch):
    """One Device for each architecture."""
    sources = [*EMULATORS.glob("common/*.cpp"), *EMULATORS.glob("ascend/*.cpp")]
    commands = []
    for arch, kernels in kernels_by_arch.items():
        (folder / f"{arch}.cpp").write_text(kernel_source(kernels))
        flags = ["-O0", "-fvisibility=hidden", f"-DOKL_EMULATED_ARCH={arch}"]
        commands.append([*COMPILER, *flags, "-c", folder / f"{arch}.cpp", "-o", folder / f"{arch}.o"])
    objects = [folder / f"{source.stem}.o" for source in sources]
    commands += [[*COMPILER, "-O2", "-c", source, "-o", made] for source, made in zip(sources, objects, strict=True)]
    compile_all(commands)
    # -Bsymbolic keeps these copies apart from the emulator that opkiln itself may have loaded.
    link = [*COMPILER, "-shared", "-Wl,-Bsymbolic", *objects]
    compile_all([*link, folder / f"{arch}.o", "-o", folder / f"{arch}.so"] for arch in kernels_by_arch)
    return {arch: Device(folder / f"{arch}.so", kernels) for arch, kernels in kernels_by_arch.items()}


def aligned(values):
    """A copy that starts a 64 B line, as device allocations do."""
    room = np.zeros(values.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + values.nbytes].view(values.dtype)
    copy[...] = values
    return copy


class Device:
    def __init__(self, path, kernels):
        self.numbers = {kernel: number for number, kernel in enumerate(kernels)}
        self.library = ctypes.CDLL(str(path))
        self.library.launch.restype = ctypes.c_char_p
        self.library.okl_emulator_get.restype = ctypes.c_int64

    def get(self, name):
        return self.library.okl_emulator_get(name.encode(), ctypes.c_int64(-1))

    def allow(self, array, flags):
        self.library.okl_emulator_allow(ctypes.c_void_p(array.ctypes.data), ctypes.c_int64(array.nbytes), flags)

    def forget(self, array):
        self.library.okl_emulator_forget(ctypes.c_void_p(array.ctypes.data))

    def launch(self, kernel, x, w, y, *, blocks=1, stream=0, order=0, saturate_half=0):
        """The violation, or None. A kernel of None is the double-buffered one. Forgets all memory afterwards."""
        self.library.okl_emulator_set(b"order", ctypes.c_int64(order))
        self.library.okl_emulator_set(b"saturate_half", ctypes.c_int64(saturate_half))
        arguments = (ctypes.c_int64 * 4)(x.ctypes.data, w.ctypes.data, y.ctypes.data, x.size)
        number = -1 if kernel is None else self.numbers[kernel]
        seen = self.library.launch(number, ctypes.c_int64(blocks), ctypes.c_void_p(stream), arguments)
        self.library.okl_emulator_forget(None)
        text = ctypes.create_string_buffer(1024)
        taken = self.library.okl_emulator_take_violation(text, ctypes.c_int64(len(text)))
        assert seen == (text.value if taken else None)
        assert not self.library.okl_emulator_has_violation()
        return seen and seen.decode()

    def run(self, kernel, x, w, y, **options):
        """With x an input, w updated in place, and y a new result."""
        self.allow(x, READABLE)
        self.allow(w, READABLE | WRITABLE)
        self.allow(y, READABLE | WRITABLE | UNWRITTEN)
        return self.launch(kernel, x, w, y, **options)
