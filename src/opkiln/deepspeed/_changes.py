"""Changes to other people's objects, with the means to take them back."""

import functools
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class Changes:
    def __init__(self) -> None:
        self._undoing = ExitStack()

    def undo(self) -> None:
        self._undoing.close()

    def on_undo(self, action: Callable[..., object], *args: Any) -> None:
        """The last to be added runs first."""
        self._undoing.callback(action, *args)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(lambda: delattr(owner, name) if old is _ABSENT else setattr(owner, name, old))

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        old = mapping.get(key, _ABSENT)
        mapping[key] = value
        self.on_undo(lambda: mapping.pop(key, None) if old is _ABSENT else mapping.update({key: old}))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of a function or method go to `wrapper`, with the original as an extra first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set_attribute(owner, name, wrapped)
