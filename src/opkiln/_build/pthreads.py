"""Links to threads in a way that every glibc accepts.

Since 2.32 and 2.34, these functions live in libc under new versions, which older systems lack. Linked against a
stand-in for libpthread, a library asks for them with no version, and from where older systems keep them.
"""

from collections.abc import Sequence

from opkiln._build.plan import Step

_SOURCE, _LIBRARY = "old_pthread.txt", "old_pthread.so"
FILES = {_SOURCE: "".join(f"void pthread_{name}(void) {{}}\n" for name in ("create", "detach", "sigmask"))}


def stand_in(compiler: Sequence[str]) -> Step:
    """It needs FILES. Its output goes on the link line, after the objects."""
    flags = ("-w", "-fvisibility=default", "-shared", "-Wl,-soname,libpthread.so.0")
    return Step(_LIBRARY, (_SOURCE,), (*compiler, *flags, "-x", "c", _SOURCE, "-o", _LIBRARY))
