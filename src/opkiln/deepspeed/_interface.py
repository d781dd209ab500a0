"""Checks that the installed DeepSpeed uses its modules as ours expect.

Their functions change between minor releases, and take many numbers by position. So this reads DeepSpeed's
own calls, and a release is judged by those and not by its number.
"""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import deepspeed

from opkiln._errors import OpkilnError
from opkiln.deepspeed._builders import BUILDERS

TESTED_VERSION = "0.20.3"

# The files that call each builder's module, and the expressions that hold it there.
_CALLERS = {
    "CPUAdamBuilder": {"ops/adam/cpu_adam.py": "self.ds_opt_adam"},
    "CPUAdagradBuilder": {"ops/adagrad/cpu_adagrad.py": "self.ds_opt_adagrad"},
    "CPULionBuilder": {"ops/lion/cpu_lion.py": "self.ds_opt_lion"},
    "FusedAdamBuilder": {"ops/adam/fused_adam.py": "fused_adam_cuda"},
    "FusedLionBuilder": {"ops/lion/fused_lion.py": "fused_lion_cuda"},
    "FusedLambBuilder": {"ops/lamb/fused_lamb.py": "self.fused_lamb_cuda"},
    "QuantizerBuilder": {
        "runtime/comm/coalesced_collectives.py": "quantizer_module",
        "runtime/zero/weight_quantizer.py": "self.backend_module",
        "inference/quantization/utils.py": "get_quantizer_module()",
    },
}
_CHANGED = (
    "deepspeed.ops.adam:DeepSpeedCPUAdam.step",
    "deepspeed.ops.adagrad:DeepSpeedCPUAdagrad.step",
    "deepspeed.ops.lion:DeepSpeedCPULion.step",
    "deepspeed.ops.op_builder.all_ops:ALL_OPS",
    "deepspeed.ops.op_builder.builder:OpBuilder.jit_load",
    "deepspeed.comm.torch:build_shm_op",
    "deepspeed.comm.torch:TorchBackend.inference_all_reduce",
    "deepspeed.comm.torch:TorchBackend.all_gather_into_tensor",
    "deepspeed.runtime.engine:DeepSpeedEngine._configure_optimizer",
    "deepspeed.runtime.zero.utils:ZERO_SUPPORTED_OPTIMIZERS",
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.initialize_optimizer_states",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.initialize_optimizer_states",
)


def _uses(source: str, holder: str) -> Iterator[tuple[str, int | None]]:
    """Each name that is taken from the module, and the number of arguments wherever it is called."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == holder:
            yield node.attr, None
        elif isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args):
            count = len(node.args) + len(node.keywords)
            if isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) == holder:
                yield node.func.attr, count
            elif isinstance(node.func, ast.Name) and node.func.id == "multi_tensor_applier" and node.args:
                yield ast.unparse(node.args[0]).removeprefix("self."), count  # a chunk size takes the function's place


def _differences_in(file: str, holder: str, builder: str) -> Iterator[str]:
    module, title = BUILDERS[builder].module_class, BUILDERS[builder].NAME
    path = Path(deepspeed.__path__[0], file)
    uses = list(_uses(path.read_text(encoding="utf-8"), holder)) if path.is_file() else []
    if not uses:
        yield f"{file} does not call {title} through `{holder}`"
    for name, count in uses:
        if not hasattr(module, name):
            yield f"{file} uses {title}.{name}, which opkiln lacks"
        elif count is not None and count != (expected := len(inspect.signature(getattr(module, name)).parameters) - 1):
            yield f"{file} calls {title}.{name} with {count} arguments, and opkiln's takes {expected}"


def _differences() -> Iterator[str]:
    for builder, callers in _CALLERS.items():
        for file, holder in callers.items():
            yield from _differences_in(file, holder, builder)
    for name in _CHANGED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            yield f"it has no {name.replace(':', '.')}"


def check() -> None:
    if differences := list(dict.fromkeys(_differences())):
        raise OpkilnError(
            f"DeepSpeed {deepspeed.__version__} has another interface than opkiln's kernels offer:\n"
            + "".join(f"  {each}\n" for each in differences)
            + f"Nothing was changed. Install deepspeed=={TESTED_VERSION}, or to run DeepSpeed's own kernels, "
            "unset OPKILN_DEEPSPEED and do not call opkiln.deepspeed.install()."
        )
