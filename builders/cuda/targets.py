"""Architecture lists. The normal form is nvcc's own names, in order: "sm_80,sm_90,compute_90"."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

from opkiln import SettingError, UnknownNameError
from opkiln.backend import setting

OLDEST = 75
_VARIABLE = "TORCH_CUDA_ARCH_LIST"
_BEFORE_BLACKWELL = (30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90)
_TEGRA = (87, 88, 101, 110)  # NVIDIA promises no binary compatibility between these and others
_FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}
_NAMES = {  # what torch means by each, and for the last three what CMake and nvcc do
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "common": "7.5 8.0 8.6 8.9 9.0 10.0 12.0+PTX",
    "all": "7.5 8.0 8.6 8.7 8.9 9.0 10.0 10.3 11.0 12.0 12.1+PTX",
    "all-major": "7.5 8.0 9.0 10.0 11.0 12.0+PTX",
}
_ENTRY = re.compile(r"(sm_?|compute_?)?([1-9]\d?)\.?(\d)([af]?)(\+ptx|-real|-virtual)?", re.ASCII)
_ADVICE = "Write a list such as '8.0 9.0+PTX', 'sm_80,sm_90a' or 'Ampere'."


class Code(NamedTuple):
    """One thing that nvcc makes: a binary, or PTX for the driver to compile."""

    number: int
    suffix: str = ""  # "a": for this chip alone. "f": for its family
    ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.number}{self.suffix}"

    def runs_on(self, device: int) -> bool:
        if device == self.number or device < self.number or self.suffix == "a":
            return device == self.number
        if self.ptx and not self.suffix:
            return True
        return device // 10 == self.number // 10 and device not in _TEGRA and self.number not in _TEGRA


def codes(text: str) -> list[Code]:
    found: set[Code] = set()
    for word in filter(None, re.split(r"""[\s,;"']+""", text)):
        name = word.lower().removesuffix("+ptx")
        if name in _NAMES:
            named = codes(_NAMES[name])
            found.update(named, [named[-1]._replace(ptx=True)] if name != word.lower() else [])
            continue
        match = _ENTRY.fullmatch(word.lower())
        code = Code(int(match[2] + match[3]), match[4]) if match else Code(0)
        exists = code.number >= 100 or code.number in _BEFORE_BLACKWELL
        if not match or not exists or code.number < _FIRST_WITH_SUFFIX[code.suffix]:
            raise UnknownNameError(f"{word!r} is not a CUDA architecture. {_ADVICE}")
        only_ptx = (match[1] or "").startswith("compute") or match[5] == "-virtual"
        found.update(code._replace(ptx=ptx) for ptx in (only_ptx, only_ptx or match[5] == "+ptx"))
    if not found:
        raise UnknownNameError(f"{text!r} names no CUDA architecture. {_ADVICE}")
    return sorted(found)


def joined(listed: Iterable[Code]) -> str:
    return ",".join(map(str, listed))


def _too_old(listed: Iterable[Code]) -> str:
    old = joined(code for code in listed if code.number < OLDEST)
    return old and f"the cuda backend needs sm_{OLDEST} or later, which rules out {old}"


def normal(text: str) -> str:
    listed = codes(text)
    if problem := _too_old(listed):
        raise UnknownNameError(f"{problem}.")
    return joined(listed)


def configured() -> str | None:
    text = setting(_VARIABLE)
    if text is None or text.lower() in ("native", "auto"):
        return None
    try:
        listed = codes(text)
        # The variable serves other packages too, and many images list every chip in it.
        usable = [code for code in listed if code.number >= OLDEST]
        target = normal(joined(usable)) if usable else None
    except UnknownNameError as error:
        raise SettingError(f"{_VARIABLE}={text!r}: {error} Mend it, or unset it.") from None
    if problem := _too_old(listed):
        warnings.warn(f"{_VARIABLE}={text!r}: {problem}. opkiln builds for {target or 'the device'}.", stacklevel=1)
    return target


def serves(target: str, device_target: str, by_ptx: bool = True) -> bool:
    return any(code.runs_on(codes(device_target)[0].number) for code in codes(target) if by_ptx or not code.ptx)


def stand_in(wanted: Code, known: Collection[int], suffixes: Collection[str]) -> Code | None:
    """The best that an nvcc can make for the GPUs of `wanted`. No kernel uses what a suffix adds."""
    if wanted.number in known:
        return wanted if wanted.suffix in suffixes else wanted._replace(suffix="")
    forms = [Code(number, "", ptx) for ptx in (wanted.ptx, True) for number in sorted(known, reverse=True)]
    return next((code for code in forms if code.number >= OLDEST and code.runs_on(wanted.number)), None)
