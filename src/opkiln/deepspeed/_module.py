"""The base of what a builder's `load` returns."""

from collections.abc import Callable
from typing import Any, ClassVar

from opkiln._op import Op


class Module:
    """Stands in for one of DeepSpeed's extension modules. Its public methods are that module's functions."""

    _title: ClassVar[str]  # DeepSpeed's name for the op
    _ops: ClassVar[tuple[Op, ...]]  # what `load` builds; any other is built by its first call
    _on_host: ClassVar[bool] = False

    def __init__(self, load_original: Callable[[], Any]) -> None:
        self._load_original = load_original

    def __repr__(self) -> str:
        return f"<opkiln's {self._title} module>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"opkiln's {self._title} module has no {name!r}. If DeepSpeed's own has, this version of it is not "
            "supported: unset OPKILN_DEEPSPEED, or do not call opkiln.deepspeed.install()."
        )
