"""Installs as soon as DeepSpeed has been imported. opkiln.pth imports this when OPKILN_DEEPSPEED is set."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opkiln import _settings
from opkiln.deepspeed import install


class AfterImport:
    """It stays on the path for good, as libraries ask for DeepSpeed's spec just to learn whether it is there."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "deepspeed":
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            wanted = module.__name__ == name and _settings.replace_deepspeed()  # a zip's modules share a loader
            execute(module)
            if wanted:
                install()

        loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterImport())
