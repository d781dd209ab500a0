"""What AMD's kernel driver says of its GPUs, in files that open no device."""

import contextlib
import re
from itertools import takewhile
from pathlib import Path

from opkiln.backend import setting

from .._installed import text_of

SYSTEM_ROOT = Path("/")
_AMD = 0x1002


def architectures() -> list[str | None]:
    """One for each GPU that this process could open. An old kernel does not name them."""
    if not (SYSTEM_ROOT / "dev/kfd").exists():
        return []
    found = []
    for file in sorted(SYSTEM_ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        node = {name: int(value) for name, value in re.findall(r"^(\w+) (\d{1,20})$", text_of(file), re.MULTILINE)}
        with contextlib.suppress(OSError, KeyError):
            # A container sees all of the machine's topology, but only its own GPUs' nodes.
            is_here = (SYSTEM_ROOT / f"dev/dri/renderD{node['drm_render_minor']}").exists()
            if node["simd_count"] and node["vendor_id"] == _AMD and is_here:
                code = node.get("gfx_target_version")
                found.append(f"gfx{code // 10000}{code // 100 % 100:x}{code % 100:x}" if code else None)
    return found


def only_architecture() -> str | None:
    names = set(architectures())
    return names.pop() if len(names) == 1 and not setting("HSA_OVERRIDE_GFX_VERSION") else None


def left_visible(count: int) -> int:
    """HIP obeys two more variables than its own."""
    for variable in ("ROCR_VISIBLE_DEVICES", *([] if setting("HIP_VISIBLE_DEVICES") else ["CUDA_VISIBLE_DEVICES"])):
        if text := setting(variable):
            count = min(count, len(list(takewhile(lambda entry: entry.strip()[:1].isalnum(), text.split(",")))))
    return count


def description() -> str:
    if version := re.match(r"[!-~]{1,40}", text_of(SYSTEM_ROOT / "sys/module/amdgpu/version")):
        return f"amdgpu {version[0]}"
    return "the kernel's own amdgpu" if (SYSTEM_ROOT / "dev/kfd").exists() else "none"
