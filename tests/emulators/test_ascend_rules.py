"""The Ascend C emulator computes what NumPy does, and catches a planted violation of each rule."""

import os
import re
import subprocess

import numpy as np
import pytest

from emulators.ascend_expected import ARITHMETIC, CASTS, COUNT, DTYPES, REALS, exact_calls, is_integer, samples
from emulators.ascend_planted import NOT_COMPILING, PLANTED
from emulators.ascend_support import (
    COMPILER,
    EMULATORS,
    READABLE,
    UNWRITTEN,
    WRITABLE,
    aligned,
    build,
    kernel_source,
    variant,
)


def call(ctype, body, result=None):
    return f"Calls<{ctype}, {result or ctype}>", body


EXACT = {call(ctype, body, result): (ctype, result, expect) for ctype, result, body, expect in exact_calls()}
ROUNDED = {(name, ctype): call(ctype, f"{name}(c, a, n);") for name in ("Exp", "Ln") for ctype in REALS}
SUMS = {ctype: call(ctype, "ReduceSum(c, a, work, n); results = 1;") for ctype in REALS}
ADDITIONS = {
    ctype: call(ctype, f"Drain(); SetAtomicAdd<{ctype}>(); Store(y, a, n); SetAtomicNone(); results = 0;")
    for ctype in ("float", "half", "bfloat16_t", "int32_t", "int16_t", "int8_t")
}
ANY_MODE = {
    (source, to): call(source, "Cast(c, a, RoundMode(GetBlockNum() - 1), n); results = 0;", to) for source, to in CASTS
}
SCATTER = "Rules", "DataCopyPad(y[1], a, {3, 20, 1, 8, 0}); DataCopy(w, a, DataCopyParams{2, 1, 2, 1});"
LAST_BLOCK = "Rules", "SetFlag<HardEvent::V_S>(8);"
READ_BACK = "Rules", "Emit(a, 8); Drain(); Load(c, w, 8);"
BFLOAT16 = {name: call("bfloat16_t", f"{name}(c, a, b, n);") for name in ARITHMETIC}
ROOT = call("float", "Sqrt(c, a, n);")
NARROW = call("float", "Cast(c, a, RoundMode::CAST_RINT, n);", "half")


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    tables = [ROUNDED, SUMS, ADDITIONS, ANY_MODE]
    kernels = {
        2201: [*EXACT, *(kernel for table in tables for kernel in table.values()), SCATTER, LAST_BLOCK, READ_BACK],
        3510: [*BFLOAT16.values(), ROOT],
    }
    for planted in PLANTED.values():
        kernels[planted.arch] += [("Rules", variant(planted.body, broken=broken)) for broken in (False, True)]
    return build(tmp_path_factory.mktemp("ascend"), kernels)


@pytest.fixture
def device(devices):
    return devices[2201]


def compute(device, kernel, a, b=None, dtype=None, **options):
    y = np.zeros(a.size, dtype or a.dtype)
    assert device.run(kernel, a, a.copy() if b is None else b, y, **options) is None
    return y


def assert_same(actual, expected):
    if not is_integer(actual.dtype):
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def operands():
    x = np.arange(1, 257, dtype=np.float32)
    return aligned(x), aligned(-x), aligned(0 * x)


@pytest.mark.parametrize("arch", [2201, 3510])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(("count", "blocks"), [(1, 1), (1000, 40), (25_003, 3)])
def test_a_double_buffered_kernel_passes(devices, arch, order, count, blocks):
    x, w = np.random.default_rng(0).normal(size=(2, count)).astype(np.float32)
    assert_same(compute(devices[arch], None, x, w, blocks=blocks, order=order), 2 * x + w)


def test_a_tensor_may_be_updated_in_place(device):
    x, w = np.random.default_rng(0).normal(size=(2, 9001)).astype(np.float32)
    expected = 2 * x + w
    device.allow(x, READABLE)
    device.allow(w, READABLE | WRITABLE)
    assert device.launch(None, x, w, w, blocks=2) is None
    assert_same(w, expected)


@pytest.mark.parametrize("kernel", EXACT, ids=lambda kernel: re.sub(r"\W+", "-", " ".join(kernel))[6:70])
def test_a_call_is_exact(device, kernel):
    ctype, result, expect = EXACT[kernel]
    a, b = samples(ctype, 0), samples(ctype, 1)
    b[::5] = a[::5]
    with np.errstate(all="ignore"):
        quiet = [values if is_integer(a.dtype) else np.where(values != values, np.nan, values) for values in (a, b)]
        a, b = (values.astype(a.dtype) for values in quiet)  # NumPy's fmax passes a signalling NaN on
        expected = expect(a, b)
    assert_same(compute(device, kernel, a, b, DTYPES[result])[: expected.size], expected)


@pytest.mark.parametrize(("name", "ctype"), ROUNDED)
def test_exp_and_ln_are_within_a_unit(device, name, ctype):
    a = samples(ctype, 0)
    limits = np.finfo(a.dtype)
    with np.errstate(all="ignore"):
        expected = {"Exp": np.exp, "Ln": np.log}[name](a.astype(np.float64)).astype(a.dtype)
    actual = compute(device, ROUNDED[name, ctype], a)
    np.testing.assert_allclose(actual, expected, rtol=limits.eps, atol=limits.smallest_subnormal)


@pytest.mark.parametrize("ctype", REALS)
@pytest.mark.parametrize("count", [1, 7, 4096, 8191])
def test_sums_are_pairwise_in_float(device, ctype, count):
    a = np.random.default_rng(count).uniform(0, 1, count).astype(DTYPES[ctype])
    level = np.pad(a.astype(np.float32), (0, 8192 - count))
    while level.size > 1:
        level = level[::2] + level[1::2]
    assert compute(device, SUMS[ctype], a)[0] == level.astype(a.dtype)[0]


@pytest.mark.parametrize("ctype", ADDITIONS)
def test_blocks_add_atomically(device, ctype):
    x = (np.arange(COUNT) % 20).astype(DTYPES[ctype])
    y = np.ones_like(x)
    device.allow(x, READABLE)
    device.allow(y, READABLE | WRITABLE)
    assert device.launch(ADDITIONS[ctype], x, x, y, blocks=3) is None
    assert_same(y, np.arange(COUNT) % 20 * 3 + 1)


def test_copies_out_leave_their_gaps_alone(device):
    x, w, y = operands()
    expected_w, expected_y = w.copy(), y.copy()
    expected_y[1:6], expected_y[8:13], expected_y[15:20] = x[:5], x[16:21], x[32:37]
    expected_w[:8], expected_w[16:24] = x[:8], x[24:32]
    assert device.run(SCATTER, x, w, y) is None
    assert_same(y, expected_y)
    assert_same(w, expected_w)


@pytest.mark.parametrize(("source", "to"), CASTS)
def test_only_the_listed_cast_modes_pass(device, source, to):
    a = samples(source, 0)
    for number, mode in enumerate(["NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"]):
        violation = device.run(ANY_MODE[source, to], a, a.copy(), np.zeros(COUNT, DTYPES[to]), blocks=number + 1)
        assert violation is None if mode in CASTS[source, to] else re.match(f"mode: Cast.*CAST_{mode} ", violation)


def test_half_overflow_follows_the_setting(device):
    a = np.array([1e6, -1e6, 1.1], np.float32)
    assert_same(compute(device, NARROW, a, dtype=np.float16), np.float16([np.inf, -np.inf, 1.1]))
    assert_same(compute(device, NARROW, a, dtype=np.float16, saturate_half=1), np.float16([65504, -65504, 1.1]))


@pytest.mark.parametrize("name", BFLOAT16)
def test_the_950_computes_in_bfloat16(devices, name):
    a, b = np.random.default_rng(0).normal(size=(2, COUNT)).astype(DTYPES["bfloat16_t"])
    assert_same(compute(devices[3510], BFLOAT16[name], a, b), ARITHMETIC[name](a, b))


def test_only_the_950_flushes_subnormals(devices):
    a = np.array([2.0**-140, 2.0**-126], np.float32)
    assert compute(devices[2201], ROOT, a).tolist() == [2.0**-70, 2.0**-63]
    assert compute(devices[3510], ROOT, a).tolist() == [0, 2.0**-63]


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_violation_is_caught_and_its_mend_passes(devices, name):
    message, body, blocks, arch = PLANTED[name]
    for order in (0, 1):
        violation = devices[arch].run(("Rules", variant(body, broken=True)), *operands(), blocks=blocks, order=order)
        assert re.match(message, violation or "nothing was caught"), violation
        mended = "Rules", variant(body, broken=False)
        assert devices[arch].run(mended, *operands(), blocks=blocks, order=order) is None


def test_every_listed_rule_is_planted():
    header = (EMULATORS / "ascend" / "kernel_operator.h").read_text()
    listed = set(re.findall(r"^ \*   ([a-z-]+)", header, re.MULTILINE))
    assert {planted.message.split(":")[0] for planted in PLANTED.values()} == listed - {"launch"} | {"read-only"}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """What the compiler says of the broken kernels, by line. It accepts the mended ones."""
    path = tmp_path_factory.mktemp("ascend") / "planted.cpp"

    def check(broken):
        path.write_text(kernel_source([("Rules", variant(body, broken=broken)) for _, body in NOT_COMPILING.values()]))
        flags = ["-fsyntax-only", "-fdiagnostics-plain-output"]
        return subprocess.run(
            [*COMPILER, *flags, path], capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
        )

    assert check(broken=False).stderr == ""
    errors, line = {}, None
    for text in check(broken=True).stderr.splitlines():
        if place := re.search(r"planted\.cpp:(\d+):", text):
            line = int(place[1])
        if "error:" in text:
            errors[line] = errors.get(line, "") + text
    return errors


@pytest.mark.parametrize("name", NOT_COMPILING)
def test_what_bisheng_rejects_does_not_compile(complaints, name):
    assert NOT_COMPILING[name][0] in complaints[list(NOT_COMPILING).index(name) + 2]


@pytest.mark.parametrize("blocks", [0, 65536])
def test_the_number_of_blocks_is_checked(device, blocks):
    assert device.run(None, *operands(), blocks=blocks).startswith("launch: ")


def test_a_launch_is_recorded(device):
    before = max(device.get("launches"), 0)
    assert device.run(None, *operands(), blocks=5, stream=1234) is None
    assert (device.get("launches"), device.get("blocks"), device.get("stream")) == (before + 1, 5, 1234)


@pytest.mark.parametrize(("order", "block"), [(0, 0), (1, 3)])
def test_a_violation_names_the_line_and_the_first_block_to_run(device, order, block):
    line = device.numbers[LAST_BLOCK] + 2
    violation = device.run(LAST_BLOCK, *operands(), blocks=4, order=order)
    assert violation.startswith(f"flag: SetFlag (2201.cpp:{line}) in block {block}: ")


def test_an_access_needs_one_range_that_permits_all_of_it(device):
    x, w, y = operands()

    def violation(*ranges, forget=None):
        for array, flags in [(x, READABLE), (y, WRITABLE), *ranges]:
            device.allow(array, flags)
        if forget is not None:
            device.forget(forget)
        return (device.launch(READ_BACK, x, w, y) or "none").split(":")[0]

    assert violation() == "global-bounds"
    assert violation((w[:4], READABLE), (w[4:], READABLE)) == "global-bounds"
    assert violation((w, WRITABLE)) == "write-only"
    assert violation((w, READABLE | UNWRITTEN)) == "unwritten"
    assert violation((w, READABLE), forget=w) == "global-bounds"
    assert violation((w, READABLE), (w[1:], READABLE), forget=w[1:]) == "none"
    assert violation((w, WRITABLE), (w[:8], READABLE), *((w[at : at + 1], WRITABLE) for at in range(256))) == "none"


def test_a_write_counts_in_every_range_that_it_touches(device):
    x, _, y = operands()
    device.allow(x, READABLE)
    device.allow(y, WRITABLE)
    device.allow(y[:12], READABLE | UNWRITTEN)
    assert device.launch(READ_BACK, x, y, y) is None
