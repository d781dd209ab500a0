"""From a call's arguments to a launch."""

try:
    import opkiln._runtime._binder  # noqa: F401
except ModuleNotFoundError:
    raise ImportError("opkiln's compiled part is missing. In its checkout, run `pip install -e .` again.") from None
