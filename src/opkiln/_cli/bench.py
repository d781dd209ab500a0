"""`opkiln bench`."""

from argparse import Namespace
from importlib.util import find_spec

from opkiln._errors import OpkilnError
from opkiln._named_ops import find_op


def run(options: Namespace) -> None:
    if find_spec("torch") is None:
        raise OpkilnError("bench compares ops with torch, which is missing. Run `pip install torch`.")
    from opkiln import _bench
    from opkiln._bench.devices import Device

    ops = [find_op(name) for name in options.ops or _bench.DEFAULT_OPS]
    shapes, dtypes, device = options.shape or _bench.SHAPES, options.dtype or _bench.DTYPES, Device(options.device)
    print(_bench.table(_bench.measure(ops, shapes, dtypes, not options.no_compile, device), device))
