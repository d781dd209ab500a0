"""Turns an in-place op into a torch optimizer."""

from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, contains, is_, is_not, itemgetter
from typing import Any, ClassVar

import torch

from opkiln import _registry
from opkiln._dispatch.dispatcher import FIRST_TENSOR
from opkiln._errors import ArgumentError
from opkiln._op import Op
from opkiln.optim import _memory
from opkiln.optim._clipping import total_norm
from opkiln.optim._steps import DeviceStepCounts, StepCounts

State = dict[str, Any]
_SUPPLIED = ("step", "first_step", "grad_scale")
_OPTIONS = ("fp32_state", "master_weights", "max_grad_norm")


class _Pending:
    """A step that is checked and built, and has changed nothing yet."""

    def __init__(self) -> None:
        self.new_states: dict[torch.Tensor, State] = {}
        self.actions: list[Callable[[], Any]] = []


class FusedOptimizer(torch.optim.Optimizer):
    """The base of opkiln's optimizers, and of yours: set `update` to an op that writes in place.

    The op's first two arguments are the parameter and its gradient. Its other InOut arguments are state,
    kept under their names. Its scalars come from the parameter group, by name. If it has them, these
    are supplied too: `step` (from 1), `first_step`, `grad_scale`, and an optional InOut `master`.

    With `fp32_state`, 16-bit parameters have float32 state. With `master_weights` they also have a
    float32 copy, which takes the updates. `max_grad_norm` clips the norm of all gradients together.
    """

    update: ClassVar[Op | str]
    grad_norm: float | None = None  # before clipping, at the last step with `max_grad_norm`

    def __init__(
        self,
        params: Any,
        *args: Any,
        fp32_state: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.fp32_state = fp32_state
        self.master_weights = master_weights
        self.max_grad_norm = max_grad_norm
        self._read_op()
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ArgumentError(f"'max_grad_norm' must be positive, not {max_grad_norm}.")
        if master_weights:
            self._require_argument("master", "master_weights")
        if max_grad_norm is not None:
            self._require_argument("grad_scale", "max_grad_norm")
        super().__init__(params, *args, **kwargs)
        if self.defaults.get("differentiable"):
            raise ArgumentError("a fused step cannot be differentiated. Use torch.optim for differentiable=True.")
        self._adopt(self.state)  # torch's Adagrad has made some already

    def _read_op(self) -> None:
        update = getattr(type(self), "update", None)
        op = _registry.catalogue_op(update) if isinstance(update, str) else update
        parameters = op._definition.signature.parameters if isinstance(op, Op) else ()
        if not isinstance(op, Op) or len(parameters) < 2 or not parameters[0].mutable or parameters[1].role != "tensor":
            raise ArgumentError(
                f"{type(self).__name__}.update must be an op that begins (param: kl.InOut, grad: kl.Tensor)."
            )
        self._op = op
        self._signature = op._definition.signature
        self._step_counts: dict[Any, StepCounts | DeviceStepCounts] = {}
        self._indexed: tuple[list[Any], dict[int, State]] = ([], {})
        self._step_supports_amp_scaling = "grad_scale" in self._signature.names  # GradScaler looks for this

    def _require_argument(self, name: str, feature: str) -> None:
        if name not in self._signature.names:
            raise ArgumentError(f"{feature} needs the op {self._op.__name__!r} to take an argument {name!r}.")

    def update_arguments(self, group: dict[str, Any]) -> dict[str, Any]:
        """The op's scalars and options for a group: by default its entries, with `betas` as beta1 and beta2."""
        settings = {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
        wanted = [each.name for each in self._signature.parameters if each.role != "tensor"]
        return {name: settings[name] for name in wanted if name in settings and name not in _SUPPLIED}

    def state_names(self, group: dict[str, Any]) -> list[str]:
        """The state that a group's parameters have: by default, the op's InOut arguments that are not optional."""
        return [each.name for each in self._signature.parameters[2:] if each.mutable and not each.optional]

    def initial_value(self, name: str, group: dict[str, Any]) -> float:
        """What a new state tensor is filled with."""
        return 0.0

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float = 1.0) -> Any:
        """Update every parameter that has a gradient, or raise and change nothing.

        Gradients are read as if multiplied by `grad_scale`. They are never written, not even by clipping.
        """
        if torch.compiler.is_compiling():  # the step is fused already
            return torch.compiler.disable(self._step)(closure, grad_scale)
        return self._step(closure, grad_scale)

    def _step(self, closure: Callable[[], Any] | None, grad_scale: float) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if grad_scale != 1:
            self._require_argument("grad_scale", "step(grad_scale=...)")
        # GradScaler sets these two for the length of its call.
        if getattr(self, "found_inf", None):
            return loss
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            grad_scale /= float(loss_scale)

        with torch.no_grad():
            active = [_with_gradients(group["params"]) for group in self.param_groups]
            if self.max_grad_norm is not None:
                self.grad_norm = total_norm([grad for _, grads in active for grad in grads]) * abs(grad_scale)
                grad_scale *= min(self.max_grad_norm / (self.grad_norm + 1e-6), 1.0)
            pending = _Pending()
            for number, (params, grads) in enumerate(active):
                try:
                    self._prepare_group(number, params, grads, grad_scale, pending)
                except ArgumentError as error:
                    raise ArgumentError(f"{type(self).__name__}, parameter group {number}: {error}") from None
            for param, state in pending.new_states.items():
                self.state[param].update(state)
            for action in pending.actions:
                action()
        return loss

    def _prepare_group(
        self, number: int, params: list[Any], grads: list[Any], grad_scale: float, pending: _Pending
    ) -> None:
        group, signature = self.param_groups[number], self._signature
        arguments: dict[str, Any] = {
            each.name: None for each in signature.parameters[2:] if each.mutable and each.optional
        }
        on_device = bool(params) and _counts_on_device(params, group, "step" in signature.names)
        arguments |= {name: _number(value, on_device) for name, value in self.update_arguments(group).items()}
        if "grad_scale" in signature.names:
            arguments["grad_scale"] = grad_scale
        states: list[State] = list(map(self._state_index().get, map(id, params), repeat({})))
        mastered = list(map(contains, states, repeat("master")))
        if self.master_weights:
            mastered = [has or param.dtype.itemsize < 4 for has, param in zip(mastered, params, strict=True)]
        # An optional argument is there for a whole call or not at all.
        kinds = set(mastered)
        for has_master in kinds:
            chosen: list[list[Any]] = [params, grads, states]
            if len(kinds) > 1:
                chosen = [list(compress(each, (flag == has_master for flag in mastered))) for each in chosen]
            names = self.state_names(group) + ["master"] * has_master + ["step"] * ("step" in signature.names)
            columns = self._columns(chosen[0], chosen[2], names, group, pending)
            if "step" in columns:
                counts = self._counts_of(number, has_master, chosen[0], chosen[2], columns["step"], on_device)
                columns["step"] = counts.upcoming()
                pending.actions.append(counts.advance)
            if "first_step" in signature.names:
                own = set(names) - {"master"}
                columns["first_step"] = bool(own and pending.new_states) and [
                    own.isdisjoint(self.state.get(param, ())) for param in chosen[0]
                ]
            values = signature.bind((chosen[0], chosen[1]), arguments | columns)
            pending.actions.append(self._op._dispatcher.prepare(values, FIRST_TENSOR))  # no graph holds state

    def _counts_of(
        self, number: int, has_master: bool, params: list[Any], states: list[State], steps: list[Any], on_device: bool
    ) -> StepCounts | DeviceStepCounts:
        counts = self._step_counts.get((number, has_master))
        if counts and isinstance(counts, DeviceStepCounts) == on_device and counts.choose(steps):
            return counts
        if on_device:
            counts = DeviceStepCounts(states, params[0].device)
        else:  # with those that have no gradient now, as an expert that no token chose will have one again
            stepping, index = set(map(id, params)), self._state_index()
            idle = (
                index.get(id(param), {}) for param in self.param_groups[number]["params"] if id(param) not in stepping
            )
            counts = StepCounts(states + [own for own in idle if "step" in own and ("master" in own) == has_master])
        counts.choose([state["step"] for state in states])
        self._step_counts[number, has_master] = counts
        return counts

    def _columns(
        self, params: list[Any], states: list[State], names: list[str], group: dict[str, Any], pending: _Pending
    ) -> dict[str, Any]:
        """Each name's value in every state. A state that lacks one is replaced, in `states`, by a fuller copy."""
        columns = {}
        for name in names:
            try:
                columns[name] = list(map(itemgetter(name), states))
            except KeyError:
                lacking = [n for n, state in enumerate(states) if name not in state]
                owners = [params[n] for n in lacking]
                values: list[Any] = [0] * len(owners)
                if name != "step":
                    initial = owners if name == "master" else [self.initial_value(name, group)] * len(owners)
                    values = _memory.new_state(owners, list(map(self._dtype, owners)), initial)
                for n, value in zip(lacking, values, strict=True):
                    states[n] = pending.new_states[params[n]] = {**states[n], name: value}
                columns[name] = [state[name] for state in states]
        return columns

    def _state_index(self) -> dict[int, State]:
        """`self.state` by id. A tensor's own hash is a Python function, and would cost a tenth of a step."""
        keys, index = self._indexed
        is_current = len(keys) == len(self.state) and all(map(is_, keys, self.state))
        if not is_current or not all(map(is_, index.values(), self.state.values())):
            self._indexed = list(self.state), {id(param): state for param, state in self.state.items()}
        return self._indexed[1]

    def _dtype(self, param: torch.Tensor) -> torch.dtype:
        widen = (self.fp32_state or self.master_weights) and param.is_floating_point() and param.dtype.itemsize < 4
        return torch.float32 if widen else param.dtype

    def _adopt(self, states: dict[torch.Tensor, State]) -> None:
        """Make these the parameters' states, as copies. torch would round float32 to a 16-bit parameter's dtype."""
        found = [
            (param, name, value)
            for param, state in states.items()
            for name, value in state.items()
            if name != "step" and isinstance(value, torch.Tensor) and value.shape == param.shape
        ]
        dtypes = [
            torch.float32 if value.dtype == torch.float32 and param.dtype.itemsize < 4 else self._dtype(param)
            for param, _, value in found
        ]
        copies = _memory.new_state([each[0] for each in found], dtypes, [each[2] for each in found])
        for (param, name, _), copy in zip(found, copies, strict=True):
            self.state[param][name] = copy

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # Some formats refuse tensors that share memory, as the step counts do.
        for key, state in saved["state"].items():
            if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                saved["state"][key] = {**state, "step": state["step"].clone()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loading: dict[str, Any] = {}

        def restore_dtypes(_: object) -> None:
            keys = chain.from_iterable(group["params"] for group in loading["param_groups"])
            params: Iterable[Any] = chain.from_iterable(group["params"] for group in self.param_groups)
            states = {param: dict(loading["state"].get(key, {})) for key, param in zip(keys, params, strict=True)}
            for param, state in states.items():
                for name, value in list(state.items()):
                    # A master copy no wider than its parameter has been through torch's optimizer, and is stale.
                    if value is None or (name == "master" and not param.dtype.itemsize < value.dtype.itemsize):
                        del state[name], self.state[param][name]
            self._adopt(states)

        # As hooks, these see what the user's own hooks make of the state, and finish before theirs look at it.
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: loading.update(given)),
            self.register_load_state_dict_post_hook(restore_dtypes, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in _OPTIONS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._read_op()
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)


def _with_gradients(params: list[Any]) -> tuple[list[Any], list[Any]]:
    grads = list(map(attrgetter("grad"), params))
    present = list(map(is_not, grads, repeat(None)))
    return (params, grads) if all(present) else (list(compress(params, present)), list(compress(grads, present)))


def _counts_on_device(params: list[Any], group: dict[str, Any], counts_steps: bool) -> bool:
    """Whether the group is `capturable`, so that a graph's replay must see its steps and rates change."""
    device = params[0].device
    if device.type == "cpu":
        return False
    if group.get("capturable"):
        if any(param.device != device for param in params):
            raise ArgumentError("with capturable=True, a group's parameters must all be on one device.")
        return True
    is_capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    if counts_steps and is_capturing and is_capturing():
        raise ArgumentError(
            "a graph is being captured, and its replays would all repeat this step's count. "
            "Set 'capturable' to True in the parameter group."
        )
    return False


def _number(value: Any, stays_on_device: bool) -> Any:
    """torch lets a rate be a tensor with one element, of any shape."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return value
    return value.view(()) if stays_on_device and not value.is_cpu else value.item()
