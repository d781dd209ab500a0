"""Patched models go wherever the stock ones do."""

import copy
import io

import pytest
import torch

import opkiln

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SCRIPTABLE = [
    ("llama", "model.norm"),
    ("llama", "model.layers.0.mlp"),
    ("gemma", "model.norm"),
    ("gpt2", "transformer.ln_f"),
]
LAYERS = [*SCRIPTABLE, ("gemma", "model.layers.0.mlp"), ("gpt2", "transformer.h.0.mlp")]  # two that torch cannot script


def pair(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 31, "use_cache": False}
    if family != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    opkiln.patch(patched := copy.deepcopy(stock))
    return stock, patched


def scripted(layer):
    torch.jit.save(torch.jit.script(torch.nn.Sequential(layer)), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("convert", "family", "name"),
    [(torch.fx.symbolic_trace, *each) for each in LAYERS] + [(scripted, *each) for each in SCRIPTABLE],
)
def test_a_layer_is_the_stock_one_and_stays_patched(convert, family, name, launches):
    (stock, patched), x = (model.get_submodule(name) for model in pair(family)), torch.randn(2, 3, 16)
    assert torch.equal(convert(patched)(x), convert(stock)(x))
    assert not launches
    patched(x)
    assert launches


class Logits(torch.nn.Sequential):
    def forward(self, ids):
        return self[0](ids).logits


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_onnx_and_unfused_export(family):
    import onnxruntime

    (stock, patched), ids = (Logits(model).eval() for model in pair(family)), torch.randint(31, (2, 5))
    assert "ops.opkiln" in torch.export.export(patched, (ids,)).graph_module.code
    with opkiln.unfused():
        program = torch.export.export(patched, (ids,))
    assert "opkiln" not in program.graph_module.code
    assert torch.equal(program.module()(ids), stock(ids))
    saved = torch.onnx.export(patched, (ids,), dynamo=True, verbose=False).model_proto.SerializeToString()
    [logits] = onnxruntime.InferenceSession(saved).run(None, {"ids": ids.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), stock(ids))


def test_a_wrong_shape_is_still_a_runtime_error():
    with pytest.raises(RuntimeError) as caught:
        pair("llama")[1].model.norm(torch.ones(2, 5))
    assert isinstance(caught.value, opkiln.ArgumentError)
