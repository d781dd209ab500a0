"""Which layers of which model families are replaced. Classes go by name, so none has to be imported."""

from collections.abc import Iterator

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from opkiln._patch.loss import CausalLoss
from opkiln._patch.mlp import BiasGeluMLP, GatedMLP
from opkiln._patch.norms import LayerNorm, OffsetRMSNorm, RMSNorm
from opkiln._patch.replacement import Replacement, qualified_name
from opkiln._patch.rope import Rope
from opkiln._patch.swap import stock_class


def _family(prefix: str, **layers: Replacement | None) -> dict[str, Replacement | None]:
    module = f"transformers.models.{prefix.lower()}.modeling_{prefix.lower()}"
    return {f"{module}.{prefix}{suffix}": replacement for suffix, replacement in layers.items()}


def _like_llama(prefix: str, norm: Replacement) -> dict[str, Replacement | None]:
    return _family(prefix, RMSNorm=norm, MLP=GatedMLP(), Attention=Rope(), ForCausalLM=CausalLoss())


_LAYERS = {
    **_like_llama("Llama", RMSNorm()),
    **_like_llama("Mistral", RMSNorm()),
    **_like_llama("Qwen2", RMSNorm()),
    **_like_llama("Qwen3", RMSNorm()),
    **_like_llama("Gemma", OffsetRMSNorm()),
    **_family("GPT2", MLP=BiasGeluMLP(), Attention=None, LMHeadModel=CausalLoss()),  # None: nothing to fuse
}
# Any model may hold torch's LayerNorm, so it counts only as the child of one of these.
_GPT2_PARENTS = _family("GPT2", Model=None, Block=None)
_GPT2_LAYERS = {**_LAYERS, "torch.nn.modules.normalization.LayerNorm": LayerNorm()}
_WORTH_REPORTING = ("Norm", "MLP", "Attention", "ForCausalLM", "LMHeadModel")


def _ancestor_in(table: dict[str, Replacement | None], module: Module) -> type[Module] | None:
    # From the base down, as a patched class has the name of its parent.
    return next((cls for cls in reversed(type(module).__mro__) if qualified_name(cls) in table), None)


def _obstacle(module: Module, known: type[Module], replacement: Replacement) -> str | None:
    cls = stock_class(module)
    if cls is not type(module) and "_opkiln_options" in vars(module):
        return None  # patched already
    if is_parametrized(module):
        return "it is parametrized"
    for method in replacement.methods:
        if method in vars(module):
            return f"something else has wrapped its {method}"
        if getattr(cls, method, None) is not getattr(known, method, None):
            return f"{cls.__name__} has its own {method}"
    return replacement.obstacle(module, known.forward)


def survey(model: Module) -> Iterator[tuple[str, Module, Replacement | None, str | None]]:
    """Each layer of interest: its name, itself, its replacement if any, and what stands in the way."""
    in_gpt2: set[int] = set()
    for name, module in model.named_modules():
        if _ancestor_in(_GPT2_PARENTS, module):
            in_gpt2.update(map(id, module.children()))
        table = _GPT2_LAYERS if id(module) in in_gpt2 else _LAYERS
        known = _ancestor_in(table, module)
        if known is None:
            if type(module).__name__.endswith(_WORTH_REPORTING):
                yield name, module, None, None
        elif replacement := table[qualified_name(known)]:
            yield name, module, replacement, _obstacle(module, known, replacement)
