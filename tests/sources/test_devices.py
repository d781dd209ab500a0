"""Device sources. Only host code can run here, except for Ascend C, whose stand-in compiler targets the emulator."""

import ctypes
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import opkiln
from opkiln import cpp_extension
from opkiln._backend import emulation

pytestmark = pytest.mark.extensions

KERNEL = """
    #include "factor.h"
    __global__ void scale(float *x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= FACTOR * {{ extra }}; }
    extern "C" void launch(float *x, int n, {{ prefix }}Stream_t stream) { scale<<<1, 128, 0, stream>>>(x, n); }
    extern "C" int factor() { return FACTOR * {{ extra }}; }
"""


def compiled(capfd):
    """From what a verbose build printed."""
    lines = [line for line in capfd.readouterr().err.splitlines() if " -c " in line]
    return sorted(line.rpartition(" -o ")[0].rpartition("/")[2] for line in lines)


@pytest.fixture
def cuda(tree, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    tree.write("factor.h", "#define FACTOR 2")
    tree.write("kernel.cu.j2", KERNEL)
    tree.write("host.cpp", '#include <cuda_runtime.h>\nextern "C" int release() { return CUDART_VERSION + OFFSET; }')
    flags = ["-DOFFSET=0", "--use_fast_math", "-Xptxas", "-v"]
    return opkiln.SourceBuilder(
        "scale", ["kernel.cu.j2", "host.cpp"], context={"extra": 5, "prefix": "cuda"}, cflags=flags
    )


def test_cuda_with_nvcc(tree, cuda, capfd):
    assert (cuda.backend, cuda.target, cuda.reason) == ("cuda", "sm_80", None)
    library = cuda.load(verbose=True)
    assert "for 'sm_80'" in (said := capfd.readouterr().err), said
    assert (library.factor(), library.release() >= 11010) == (10, True)
    assert library.launch.argtypes == [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    tree.write("factor.h", "#define FACTOR 3")
    assert (cuda.load(verbose=True).factor(), compiled(capfd)) == (15, ["kernel.cu"])


def test_cuda_built_with_no_device_loads_later_with_no_compiler(tree, monkeypatch):
    """The runtime is named by -l, as a user would. pip's toolkit has only its versioned name."""
    tree.write("a.cu", 'extern "C" int a() { int release; cudaRuntimeGetVersion(&release); return 1; }')

    def builder(target):
        return opkiln.SourceBuilder("a", "a.cu", target=target, ldflags=["-lcudart"])

    library = builder("8.0;8.6").build()
    assert (builder("8.6 8.0").build(), builder("8.0;8.6").load().a()) == (library, 1)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OPKILN_JIT", "0")
    assert builder("sm_86,sm_80").build() == library


def test_the_users_own_architectures_replace_the_targets(cuda):
    def architectures(*flags):
        builder = opkiln.SourceBuilder("a", "kernel.cu.j2", context=cuda.context, cflags=flags)
        [command] = json.loads(builder.compile_commands().read_text())
        return [word for word in command["arguments"] if "sm_" in word]

    assert architectures() == ["-gencode=arch=compute_80,code=sm_80"]
    assert architectures("-arch=sm_90a") == ["-arch=sm_90a"]


def test_nvcc_through_ccache(tree, cuda, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tree.folder / "../ccache"))
    monkeypatch.setenv("CXX", "ccache g++")
    for _ in range(2):
        for made in ("entries", "parts"):
            shutil.rmtree(tree.sandbox.cache / made, ignore_errors=True)
        assert cuda.load().factor() == 10
    assert "preprocessed_cache_hit\t2\n" in subprocess.check_output(["ccache", "--print-stats"], text=True)
    tree.write("factor.h", "#define FACTOR 3")
    assert cuda.load().factor() == 15


def test_a_cuda_extension_with_nvcc(tree, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    kernel = """
        #include <c10/util/Half.h>
        __global__ void halve(c10::Half *x) { *x = *x / c10::Half(2.0f); }
        int size() { return sizeof(c10::Half) * TIMES; }
    """
    module = """
        #include <Python.h>
        #include <cuda_runtime.h>
        int size();
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "halves"};
        PyMODINIT_FUNC PyInit_halves() {
            PyObject *module = PyModule_Create(&definition);
            PyModule_AddIntConstant(module, "size", size());
            return module;
        }
    """
    options = {"extra_cuda_cflags": ["-DTIMES=3 -lineinfo"], "no_implicit_headers": True}
    assert cpp_extension.load_inline("halves", module, kernel, **options).size == 6


def test_cuda_sources_with_no_device_need_a_target(tree):
    if opkiln.builders.CUDAOpBuilder.device_count():
        pytest.skip("this machine has one")
    assert "Name one, such as sm_80" in opkiln.SourceBuilder("a", tree.write("a.cu", "")).reason


ASCEND = """
    #include "acl/acl.h"
    #include "kernel_operator.h"
    #include "factor.h"

    __global__ __vector__ void scale(GM_ADDR data) {
        AscendC::GlobalTensor<float> x;
        x.SetGlobalBuffer((__gm__ float *)data);
        AscendC::TPipe pipe;
        AscendC::TQue<AscendC::TPosition::VECIN, 1> in;
        AscendC::TQue<AscendC::TPosition::VECOUT, 1> out;
        pipe.InitBuffer(in, 1, 256);
        pipe.InitBuffer(out, 1, 256);
        auto tile = in.AllocTensor<float>();
        AscendC::DataCopy(tile, x, 64);
        in.EnQue(tile);
        tile = in.DeQue<float>();
        auto result = out.AllocTensor<float>();
        AscendC::Muls(result, tile, (float)FACTOR, 64);
        out.EnQue(result);
        in.FreeTensor(tile);
        result = out.DeQue<float>();
        AscendC::DataCopy(x, result, 64);
        out.FreeTensor(result);
    }

    extern "C" void launch(float *x, aclrtStream stream) { scale<<<1, nullptr, stream>>>((GM_ADDR)x); }
"""
# It is g++ with the emulator's headers. It knows --npu-arch, and spells a launch as the emulator needs.
BISHENG = r"""
import os, re, subprocess, sys
if "--help" in sys.argv:
    sys.exit(print("--npu-arch"))
[architecture] = [word.rpartition("-")[2] for word in sys.argv if word.startswith("--npu-arch=")]
words = [f"-DOKL_EMULATED_ARCH={architecture}", *INCLUDES]
for word in sys.argv[1:]:
    if word.endswith(".asc"):
        text = re.sub(r"(\w+)<<<(\w+), nullptr, (\w+)>>>\(", r"OKL_LAUNCH(\1, \2, \3, ", open(word).read())
        open(copy := f"{os.getpid()}.cpp", "w").write(text)
        words += [f"-I{os.path.dirname(word) or '.'}", copy]
    elif not word.startswith("--npu-arch="):
        words.append(word)
sys.exit(subprocess.call(["g++", *words]))
"""


def test_ascend_c_with_a_stand_in_for_bisheng(tree, monkeypatch, capfd):
    folders = [f"-I{emulation.shipped_emulator(name)}" for name in ("ascend", "common")]
    program = tree.write("../cann/bisheng.py", f"INCLUDES = {folders!r}\n{BISHENG}")
    tree.script("../cann/bin/bisheng", f'exec {shlex.join([sys.executable, "-S", str(program)])} "$@"')
    tree.write("../cann/include/cann_release.h", "#define RELEASE 9")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(program.parent))
    tree.write("scale.asc", ASCEND)
    tree.write("host.c", "#include <cann_release.h>\nint release(void) { return RELEASE; }")
    emulator = emulation.runtime(emulation.shipped_emulator("ascend"))
    builder = opkiln.SourceBuilder("scale", ["scale.asc", "host.c"], target="Ascend910B1")
    for factor, files in ((2, ["host.c", "scale.asc"]), (3, ["scale.asc"])):
        tree.write("factor.h", f"#define FACTOR {factor}")
        capfd.readouterr()
        library = builder.load(verbose=True)
        assert (builder.backend, library.release(), compiled(capfd)) == ("npu", 9, files)
        x = np.arange(64, dtype=np.float32)
        emulator.okl_emulator_allow(ctypes.c_void_p(x.ctypes.data), ctypes.c_int64(x.nbytes), 3)
        library.launch(x, None)
        emulator.okl_emulator_forget(None)
        assert not emulator.okl_emulator_has_violation()
        assert x.tolist() == list(range(0, 64 * factor, factor))
