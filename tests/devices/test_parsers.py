"""Random input for what reads architecture lists, version files and compilers' answers."""

import contextlib
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opkiln.builders import NPUOpBuilder, _toolkit
from opkiln.builders.cuda import driver as cuda_driver
from opkiln.builders.cuda import hosts, nvcc, toolkits
from opkiln.builders.cuda import targets as cuda
from opkiln.builders.mlu import targets as mlu
from opkiln.builders.npu import cann, chips, installation
from opkiln.builders.rocm import driver as rocm_driver
from opkiln.builders.rocm import hipcc
from opkiln.builders.rocm import targets as rocm
from opkiln.builders.xpu import driver as xpu_driver
from opkiln.builders.xpu import icpx

import opkiln
from gpu.stand_ins import Machine
from opkiln.backend import Toolchain

SEPARATORS = st.sampled_from([" ", ",", ";", ", ", "\n", "\t", ";;", "' '"])
NOISE = st.binary(max_size=12) | st.text(max_size=6).map(lambda text: text.encode("gb18030"))
ODDITIES = st.sampled_from([b"\0", b"\xff", b"\r", b"\n", b"9" * 5000, b"/x" * 3000, b"-", b".", "٨".encode()])


@st.composite
def garbled(draw, *samples):
    """One of the samples, with up to three of its pieces replaced, added to or dropped."""
    pieces = re.findall(rb"\d+|[a-zA-Z]+|[\s\S]", draw(st.sampled_from(samples)).encode())
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 1))] = [draw(ODDITIES | NOISE)]
    return b"".join(pieces)


def garbled_text(*samples):
    return garbled(*samples).map(lambda content: content.decode(errors="replace"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@st.composite
def cuda_entries(draw):
    """A spelling, and nvcc's names for what it asks."""
    number = draw(st.sampled_from([75, 80, 86, 89, 90, 100, 103, 120, 130]))
    suffix = draw(st.sampled_from(["", "a", "f"][: 1 + (number >= 90) + (number >= 100)]))
    short, dotted = f"{number}{suffix}", f"{number // 10}.{number % 10}{suffix}"
    forms = dict.fromkeys((dotted, short, f"SM_{short}", f"{short}-real"), ("sm",))
    forms |= {f"{dotted}+PTX": ("sm", "compute"), f"compute_{short}": ("compute",), f"{short}-virtual": ("compute",)}
    word = draw(st.sampled_from(list(forms)))
    return word, {f"{kind}_{short}" for kind in forms[word]}


@st.composite
def rocm_entries(draw):
    chip = draw(st.sampled_from(["gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201", "gfx9-4-generic"]))
    features = [name + sign for name in ("sramecc", "xnack") if (sign := draw(st.sampled_from(["", "+", "-"])))]
    word = ":".join([chip, *draw(st.permutations(features))])
    return draw(st.sampled_from([word, word.upper()])), {":".join([chip, *features])}


@pytest.mark.parametrize(("normal", "entries"), [(cuda.normal, cuda_entries), (rocm.normal, rocm_entries)])
@settings(max_examples=60)
@given(data=st.data())
def test_a_list_keeps_every_target_whatever_its_order(normal, entries, data):
    listed = data.draw(st.lists(entries(), min_size=1, max_size=5))
    first, second = (
        "".join(word + data.draw(SEPARATORS) for word, _ in order)
        for order in (listed, data.draw(st.permutations(listed + listed[:1])))
    )
    assert sorted(normal(first).split(",")) == sorted(set().union(*(names for _, names in listed)))
    assert normal(first) == normal(second) == normal(normal(first))


@pytest.mark.parametrize(
    ("normal", "samples", "form"),
    [
        (cuda.normal, ["8.0;9.0a+PTX", "Ampere,sm_120"], r"((sm|compute)_[0-9]+[af]?,?)+"),
        (rocm.normal, ["gfx90a:xnack-;gfx1100", "gfx9-4-generic"], r"(gfx[-+:0-9a-z]+,?)+"),
        (lambda name: chips.named(name).architecture.name, ["Ascend910B4-1", "950PR_9599"], r"dav-[0-9]+"),
        (lambda name: mlu.named(name).name, ["MLU370-X8", "mtp_592"], r"mtp_[0-9]+"),
    ],
    ids=["cuda", "rocm", "npu", "mlu"],
)
def test_any_text_is_refused_or_has_a_plain_normal_form(normal, samples, form):
    @given(garbled_text(*samples))
    @example("gfx9\u0660a")
    def check(text):
        try:
            target = normal(text)
        except opkiln.UnknownNameError:
            return
        assert re.fullmatch(form, target) and normal(target) == target

    check()


def test_a_version_is_read_however_its_file_was_saved(tmp_path):
    @given(
        version=st.from_regex(r"[1-9]\.[0-9]\.(RC[1-3]|[0-9]\.alpha00[1-3])", fullmatch=True),
        line=st.sampled_from(["version={}", "Version = {} ", '  VERSION="{}"', "version='{}' # patched"]),
        others=st.lists(st.sampled_from([b"hal_version=1", b"version_dir=2", b"#version=3", b"path=\xd6\xd0", b""])),
        start=st.sampled_from([b"", b"\xef\xbb\xbf"]),
        ending=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    )
    def check(version, line, others, start, ending):
        (tmp_path / "version.info").write_bytes(start + ending.join([*others, line.format(version).encode(), *others]))
        assert cann.version_in(tmp_path / "version.info") == version

    check()


def test_no_version_or_driver_file_can_raise(machine, monkeypatch):
    node = "simd_count 8\nvendor_id 4098\ngfx_target_version 90010\ndrm_render_minor 128\n"
    files = {
        "cann/compiler/version.info": "Version=8.2.RC1\n",
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.58.02  Release\n",
        "sys/module/amdgpu/version": "6.8.5\n",
        "sys/class/kfd/kfd/topology/nodes/1/properties": node,
        "sys/class/drm/renderD128/device/vendor": "0x8086\n",
    }
    paths = [machine.file(name) for name in [*files, "dev/kfd", "dev/dri/renderD128"]]
    machine.set(ASCEND_HOME_PATH=machine.root / "cann")
    monkeypatch.setattr(installation, "distribution_version", lambda name: "2.9.0")

    def read(contents):
        for path, content in zip(paths, contents, strict=False):
            path.write_bytes(content)
        said = [NPUOpBuilder.versions()["CANN"], cuda_driver.description(), rocm_driver.description()]
        return said, rocm_driver.architectures(), xpu_driver.gpu_count()

    @given(st.tuples(*map(garbled, files.values())))
    def check(contents):
        said, architectures, _ = read(contents)
        assert all(text.isascii() and text.isprintable() and len(text) < 100 for text in said)
        assert all(name is None or re.fullmatch("gfx[0-9a-f]{3,}", name) for name in architectures)

    check()
    # What follows the facts may be in any encoding.
    whole = [text.encode() + b"by \xd6\xd0 in 2 steps\n" * ("vendor" not in name) for name, text in files.items()]
    assert read(whole) == (["8.2.RC1", "535.58.02", "amdgpu 6.8.5"], ["gfx90a"], 1)


BANNERS = {
    "-dM": "#define __GNUC__ 12\n",
    "--dryrun": '#$ _HERE_=/opt/cuda/bin\n#$ INCLUDES="-I/opt/cuda/include"\n#$ LIBRARIES= "-L/opt/cuda/lib64"\n',
    "--list-gpu-code": "sm_80\nsm_90\n",
    "nvcc": "Cuda compilation tools, release 12.8, V12.8.93\n",
    "hipcc": "HIP version: 6.2.41133-dd7f95766\nAMD clang version 18.0.0git\nInstalledDir: /opt/rocm/llvm/bin\n",
    "icpx": "Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2 (2025.3.2.20260112)\n",
    "cncc": "cncc v4.14.0 (clang version 11.1.0)\n",
}
FOUND = ["nvcc 12.8.93 with gcc 12", "hipcc 6.2 with clang 18.0.0git", "icpx 2025.3.2", "4.14.0"]


def test_a_compiler_is_known_through_noise_and_no_answer_can_raise(machine, monkeypatch):
    answers = {}
    for name in ("g++", "nvcc", "hipcc", "icpx", "cncc"):
        machine.script(f"bin/{name}", "")
    machine.file("lib/libcudart_static.a")

    def answer(command, environment=None):
        return next(answers[word] for word in (*command[1:], command[0].rpartition("/")[2]) if word in answers)

    for module in (hosts, toolkits, hipcc, icpx, _toolkit):
        monkeypatch.setattr(module, "program_output", answer)

    def found():
        for candidates in (nvcc.toolchains("sm_80"), hipcc.toolchains("gfx90a"), icpx.toolchains()):
            with contextlib.suppress(opkiln.OpkilnError):
                yield from (each.name for each in list(candidates)[:1] if isinstance(each, Toolchain))
        yield _toolkit.Toolkit("cncc", "NEUWARE_HOME", str(machine.root), "").version()

    @settings(max_examples=25)
    @given(NOISE, st.sampled_from(["\n", "\r\n"]))
    def check_noise(noise, ending):
        line = noise.decode(errors="replace")
        answers.update({word: f"{line}\n{text}{line}".replace("\n", ending) for word, text in BANNERS.items()})
        assert list(found()) == FOUND

    @settings(max_examples=150)
    @given(st.sampled_from(list(BANNERS)).flatmap(lambda word: st.tuples(st.just(word), garbled_text(BANNERS[word]))))
    @example(("--dryrun", f'_HERE_={"/x" * 3000}\n"-L/\0" "-I{"/x" * 3000}"'))
    @example(("hipcc", BANNERS["hipcc"].replace("/opt", "/x" * 3000)))
    @example(("-dM", f"#define __GNUC__ {'9' * 5000}"))
    def check_garbled(changed):
        answers.update(BANNERS | dict([changed]))
        assert len(list(found())) >= 3  # the other compilers are still found

    check_noise()
    check_garbled()
