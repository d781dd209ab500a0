"""A user's program, with only the release's public names. The release runs `store`, and today's code `use`."""

import pickle
import sys
import traceback
from functools import partial
from pathlib import Path

import torch

import opkiln
from opkiln import lang as kl
from release.catalogue_calls import CALLS, DATA, TARGET, WIDTH, outcome

OPTIMIZERS = {
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {"lr_decay": 0.1},
    "SGD": {"momentum": 0.9},
    "Lion": {},
    "Lamb": {},
}
PRECISIONS = {
    "float32": (torch.float32, {}),
    "fp32_state": (torch.float16, {"fp32_state": True}),
    "master_weights": (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
}


@opkiln.op(standard=[{"gate": kl.float32, "up": kl.float32}])
def by_name(gate: kl.Tensor, up: kl.Tensor) -> kl.Tensor:
    return gate * kl.sigmoid(gate) * up


def undecorated(gate: kl.Tensor, up: kl.Tensor) -> kl.Tensor:
    return gate * up / (1 + kl.exp(-gate))


def around_swiglu(gate, up):
    return opkiln.ops.swiglu(gate, up)


# Each computes swiglu, and each is pickled in another way.
CATALOGUE_PICKLES = {
    "catalogue": lambda: opkiln.ops.swiglu,
    "composite": lambda: opkiln.composite(opkiln.ops.swiglu)(around_swiglu),
}
OWN_PICKLES = {
    "by name": lambda: by_name,
    "by value": lambda: opkiln.op(standard=[{"gate": kl.float32, "up": kl.float32}])(undecorated),
}


def model(nn):
    torch.manual_seed(0)
    layers = [nn.RMSNorm(WIDTH, eps=1e-6), nn.LayerNorm(WIDTH), nn.Softmax(-1), nn.CrossEntropyLoss()]
    made = torch.nn.Sequential(*layers)
    for parameter in made.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return made


def model_outcome(layers, widened=False):
    """The loss, and its gradients for the input and the parameters."""
    found = outcome(lambda x: layers[-1](layers[:-1](x), TARGET), [DATA], torch.float32, widened)
    return [*found, *(parameter.grad for parameter in layers.parameters())]


def _call(name, dtype):
    call = CALLS[name]
    return outcome(partial(call.fused, getattr(opkiln.ops, name)), call.shapes, dtype, False, call.has_gradients)


def _optimizer(name, precision, values=None):
    dtype, options = PRECISIONS[precision]
    torch.manual_seed(0)
    values = values or [torch.randn(shape).to(dtype) for shape in (DATA, (WIDTH,), ())]
    parameters = [value.clone().requires_grad_() for value in values]
    return getattr(opkiln.optim, name)(parameters, lr=0.01, weight_decay=0.1, **OPTIMIZERS[name], **options)


def _trained(optimizer, steps):
    """Its parameters and state after those steps."""
    parameters = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape).to(parameter.dtype)
        optimizer.step()
    return {"parameters": [parameter.detach() for parameter in parameters], "optimizer": optimizer.state_dict()}


def store():
    assert Path(opkiln.__file__).is_relative_to(sys.prefix), f"this is not the release: {opkiln.__file__}"
    assert sorted(CALLS) == sorted(opkiln.ops.__all__)
    for name, call in CALLS.items():
        for dtype in call.dtypes:
            _call(name, dtype)
    for way, make in (CATALOGUE_PICKLES | OWN_PICKLES).items():
        outcome(op := make(), [DATA, DATA], torch.float32)
        Path(f"{way}.pickle").write_bytes(pickle.dumps(op))
    model_outcome(layers := model(opkiln.nn))
    layers.zero_grad()
    torch.save(layers, "model.pt")
    for name in OPTIMIZERS:
        for precision in PRECISIONS:
            optimizer = _optimizer(name, precision)
            torch.save(_trained(optimizer, range(3)), f"{name} {precision} checkpoint.pt")
            torch.save(optimizer, f"{name} {precision} pickle.pt")
            torch.save(_trained(optimizer, range(3, 6)), f"{name} {precision} end.pt")


def use(stored, pickles):
    """Writes each outcome, or its traceback, to outcomes.pt."""

    def unpickled(way):
        return outcome(pickle.loads(Path(stored, f"{way}.pickle").read_bytes()), [DATA, DATA], torch.float32)

    def loaded_model():
        layers = torch.load(f"{stored}/model.pt", weights_only=False)
        assert list(map(type, layers)) == list(map(type, model(opkiln.nn)))
        return model_outcome(layers)

    def resumed(name, precision, way):
        saved = torch.load(f"{stored}/{name} {precision} {way}.pt", weights_only=way == "checkpoint")
        if way == "pickle":
            return _trained(saved, range(3, 6))
        optimizer = _optimizer(name, precision, saved["parameters"])
        optimizer.load_state_dict(saved["optimizer"])
        return _trained(optimizer, range(3, 6))

    jobs = {(name, str(dtype)): partial(_call, name, dtype) for name, call in CALLS.items() for dtype in call.dtypes}
    jobs |= {way: partial(unpickled, way) for way in pickles} | {"model": loaded_model}
    for name in OPTIMIZERS:
        for precision in PRECISIONS:
            jobs |= {(name, precision, way): partial(resumed, name, precision, way) for way in ("checkpoint", "pickle")}
    outcomes = {}
    for key, job in jobs.items():
        try:
            outcomes[key] = job()
        except Exception:
            outcomes[key] = traceback.format_exc()
    torch.save(outcomes, "outcomes.pt")
