"""What is public stays for good, so each name and argument is added on purpose, in public_names.txt."""

import inspect
from importlib import import_module
from pathlib import Path

import opkiln
import opkiln.lang

LISTED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".adapter", ".backend", ".builders", ".cpp_extension", ".deepspeed", ".distributed"]
MODULES += [".lang", ".nn", ".ops", ".optim"]


def arguments(value):
    if value is opkiln.adapter.Recording or (isinstance(value, type) and issubclass(value, opkiln.lang.Value)):
        return ""  # only opkiln makes these
    function = value.__init__ if isinstance(value, type) else value
    if not getattr(function, "__module__", "").startswith("opkiln"):
        return ""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(bare))


def public_names():
    for suffix in MODULES:
        module = import_module(f"opkiln{suffix}")
        for name in sorted(module.__all__):
            value = opkiln._registry.catalogue_op(name) if suffix == ".ops" else getattr(module, name)
            yield f"{module.__name__}.{name}{arguments(value) if callable(value) else ''}"


def test_the_list_is_complete_and_current():
    assert list(public_names()) == LISTED.read_text().splitlines()


def test_every_module_without_an_underscore_is_listed():
    folder = Path(opkiln.__file__).parent
    found = {f".{each.stem}" for each in folder.iterdir() if each.name[0] != "_" and each.name != "py.typed"}
    assert found - set(MODULES) == {".build_meta", ".mindspore", ".paddle"}  # PEP 517's hooks, and an AdamW each
    assert (folder / "py.typed").exists()
