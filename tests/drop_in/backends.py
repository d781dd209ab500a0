import opkiln
from opkiln._op import intercepted

BACKENDS = ["cpu", "npu", "cuda"]


def on(backend, function, *args):
    """Call with every op inside it run by that backend: in its emulator, unless it is the CPU."""
    if backend == "cpu":
        return function(*args)
    ran = []

    def emulate(op, args, kwargs):
        ran.append(op)
        return opkiln.get_builder(op, backend, emulate=True).load()(*args, **kwargs)

    result = intercepted(emulate, function, *args)
    assert ran
    return result
