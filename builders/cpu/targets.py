"""The instruction-set tiers that CPU kernels are built for, and which of them this CPU has."""

import os
from functools import cache
from importlib import import_module
from typing import NamedTuple

from opkiln import _settings
from opkiln._errors import CannotBuildError, SettingError, UnknownNameError, suggest


class Tier(NamedTuple):
    machine: str
    flags: tuple[str, ...]
    features: tuple[str, ...]  # in NumPy's spelling
    beyond: tuple[str, ...]  # a compiler that defines one of these macros would use instructions that the tier lacks


_PAST_AVX512 = ("__AVX512VBMI__", "__AVX512VNNI__", "__AVX512BF16__", "__AVXVNNI__", "__GFNI__", "__APX_F__")
_PAST_AVX2 = ("__AVX512F__", "__FMA4__", "__TBM__", *_PAST_AVX512)
_PAST_SSE2 = ("__SSE3__", "__POPCNT__", "__LZCNT__", "__MOVBE__", "__BMI__", "__BMI2__", "__ADX__", *_PAST_AVX2)
_AVX2 = Tier("x86_64", ("-march=x86-64", "-mavx2", "-mfma", "-mf16c"), ("AVX2", "FMA3", "F16C"), _PAST_AVX2)
TIERS = {  # from the oldest to the newest of each machine
    "x86-64": Tier("x86_64", ("-march=x86-64",), (), _PAST_SSE2),
    "avx2": _AVX2,
    "avx512": Tier(
        "x86_64",
        (*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        (*_AVX2.features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
        _PAST_AVX512,
    ),
    "neon": Tier("aarch64", ("-march=armv8-a",), (), ("__ARM_FEATURE_SVE", "__ARM_FEATURE_ATOMICS")),
}
_ALIASES = {"x86_64": "x86-64", "sse2": "x86-64", "avx-512": "avx512", "aarch64": "neon", "arm64": "neon"}


def machine() -> str:
    return os.uname().machine


@cache
def runnable() -> list[str]:
    """NumPy asks the processor itself (CPUID), whereas /proc/cpuinfo is wrong under an emulator."""
    package = "_core" if int(import_module("numpy").__version__.split(".")[0]) >= 2 else "core"
    features = getattr(import_module(f"numpy.{package}._multiarray_umath"), "__cpu_features__", {})
    here = [name for name, tier in TIERS.items() if tier.machine == machine()]
    return [name for name in here if all(features.get(feature) for feature in TIERS[name].features)]


def of_machine(name: str) -> list[str]:
    if tiers := [each for each, tier in TIERS.items() if tier.machine == name]:
        return tiers
    raise UnknownNameError(f"there are no CPU kernels for {name!r}. {suggest(name, ['x86_64', 'aarch64'])}")


def is_chosen() -> bool:
    return _settings.cpu_target() is not None


def rank(name: str) -> int | None:
    """How many tiers below this CPU's best; None for one that it cannot run."""
    return runnable()[::-1].index(name) if name in runnable() else None


def resolve(requested: str | None) -> str:
    setting = None if requested else _settings.cpu_target()
    given = requested or setting
    if given is None or given.lower() == "baseline":
        if not runnable():
            raise CannotBuildError(f"there are no CPU kernels for {machine()}, only for x86-64 and aarch64.")
        return runnable()[0 if given else -1]
    name = _ALIASES.get(given.lower(), given.lower())
    if name in TIERS:
        return name
    if setting:
        raise SettingError(f"OPKILN_CPU_TARGET={setting!r} names no target. {suggest(name, TIERS)}")
    raise UnknownNameError(f"the cpu backend has no target {given!r}. {suggest(name, TIERS)}")
