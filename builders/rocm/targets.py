"""Architecture lists. The normal form is clang's own names, in order: "gfx90a:xnack-,gfx1100"."""

import re

from opkiln import SettingError, UnknownNameError
from opkiln.backend import setting

_VARIABLE = "PYTORCH_ROCM_ARCH"
_ENTRY = re.compile(r"(gfx(?:(9|1\d)\d[\da-f]|(9|1\d)(?:-\d)?-generic))((?::(?:sramecc|xnack)[+-])*)", re.ASCII)
_GENERIC = {  # the chips that each runs on
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9(42|50)",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11[05].",
    "gfx12-generic": "gfx120.",
}


def _parsed(word: str) -> tuple[int, str, list[str]]:
    """The generation, the chip and its features."""
    match = _ENTRY.fullmatch(word.lower())
    features = sorted(set(match[4].split(":")[1:])) if match else []
    if not match or len({feature[:-1] for feature in features}) < len(features):
        raise UnknownNameError(
            f"{word!r} is not an AMD architecture from gfx900 on. Write a list such as 'gfx90a:xnack-;gfx942;gfx1100'."
        )
    return int(match[2] or match[3]), match[1], features


def normal(text: str) -> str:
    entries = sorted(map(_parsed, list(filter(None, re.split(r"""[\s,;"']+""", text))) or [text]))
    return ",".join(dict.fromkeys(":".join([chip, *features]) for _, chip, features in entries))


def configured() -> str | None:
    text = setting(_VARIABLE)
    try:
        return normal(text) if text and text.lower() != "native" else None
    except UnknownNameError as error:
        raise SettingError(f"{_VARIABLE}={text!r}: {error} Mend it, or unset it.") from None


def wave_sizes(target: str) -> list[int]:
    return list(dict.fromkeys(64 if _parsed(entry)[0] == 9 else 32 for entry in target.split(",")))


def serves(target: str, device_target: str) -> bool:
    """Code that leaves a feature open runs with it on or off."""
    _, device, modes = _parsed(device_target)
    entries = map(_parsed, target.split(","))
    return any(
        re.fullmatch(_GENERIC.get(chip, chip), device) and set(needs) <= set(modes) for _, chip, needs in entries
    )
