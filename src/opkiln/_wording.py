"""Any exception as text, for a report."""

from opkiln._errors import OpkilnError


def in_words(error: BaseException) -> str:
    """opkiln's own messages explain themselves. Another's needs its class."""
    return str(error) if isinstance(error, OpkilnError) else f"{type(error).__name__}: {error}"
