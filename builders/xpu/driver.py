"""What the kernel says of Intel's GPUs, in files that open no device."""

from pathlib import Path

from .._installed import text_of

SYSTEM_ROOT = Path("/")
_INTEL = "0x8086"
_INTEGRATED = "0000:00:02.0"  # the PCI address of every GPU inside an Intel processor


def gpu_count() -> int:
    """As in torch, an integrated GPU counts only where there is no card."""
    addresses = []
    for node in SYSTEM_ROOT.glob("dev/dri/renderD*"):
        device = SYSTEM_ROOT / "sys/class/drm" / node.name / "device"
        if text_of(device / "vendor").strip() == _INTEL:
            addresses.append(device.resolve().name)
    return sum(address != _INTEGRATED for address in addresses) or len(addresses)
