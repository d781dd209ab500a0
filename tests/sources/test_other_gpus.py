"""HIP and SYCL sources, compiled by the real hipcc and icpx. No kernel runs."""

import pytest

import opkiln
from gpu.on_host import TOOLCHAINS

pytestmark = pytest.mark.gpu_toolchains

HIP = """
    #include <hip/hip_runtime.h>
    #include "factor.h"
    __global__ void scale(float *x) { x[threadIdx.x] *= FACTOR; }
    extern "C" void launch(float *x, hipStream_t stream) { scale<<<1, 64, 0, stream>>>(x); }
    extern "C" int factor() { return FACTOR; }
"""
SYCL = """
    #include <sycl/sycl.hpp>
    #include "factor.h"
    extern "C" void launch(float *x, sycl::queue *queue) { queue->single_task([=] { *x *= FACTOR; }); }
    extern "C" int factor() { return FACTOR; }
"""


@pytest.mark.parametrize(
    ("name", "text", "target", "mark"),
    [("a.hip", HIP, "gfx90a", b"amdgcn-amd-amdhsa--gfx90a"), ("a.sycl", SYCL, "spir64", b"spir64")],
    ids=["hipcc", "icpx"],
)
def test_a_library_follows_its_header(tree, monkeypatch, name, text, target, mark):
    monkeypatch.setenv("ONEAPI_ROOT", str(TOOLCHAINS / "sycl"))
    newer_runtime = TOOLCHAINS / "sycl/lib/libstdc++.so.6" if name == "a.sycl" else None  # conda's SYCL needs it
    builder = opkiln.SourceBuilder("scale", [tree.write(name, text), tree.write("b.c", "int b;")], target=target)
    for factor in (2, 3):
        tree.write("factor.h", f"#define FACTOR {factor}")
        assert mark in builder.build().read_bytes()
        load = f"opkiln.SourceBuilder('scale', ['project/{name}', 'project/b.c'], target={target!r}).load()"
        assert tree.sandbox.run(f"print({load}.factor())", LD_PRELOAD=newer_runtime) == f"{factor}\n"
