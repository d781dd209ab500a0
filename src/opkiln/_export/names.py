"""A user's words as C identifiers and comments, in which they can mean nothing else."""

import re
from collections import Counter
from collections.abc import Iterable

from opkiln._errors import ArgumentError

# The words of C and C++ that Python allows as names, and the lowercase macros of their compilers and libraries.
_KEYWORD = re.compile(
    "alignas|alignof|and_eq|asm|auto|bitand|bitor|bool|case|catch|char|compl|complex|concept|const|consteval|"
    "constexpr|constinit|co_await|co_return|co_yield|contract_assert|decltype|default|delete|do|double|enum|errno|"
    "explicit|export|extern|false|float|friend|goto|imaginary|inline|int|linux|long|mutable|namespace|new|noexcept|"
    "noreturn|not_eq|nullptr|operator|or_eq|private|protected|public|register|requires|restrict|short|signed|sizeof|"
    "static|static_assert|stderr|stdin|stdout|struct|switch|template|this|thread_local|throw|true|typedef|typeid|"
    "typename|typeof|typeof_unqual|union|unix|unsigned|using|virtual|void|volatile|xor|xor_eq|"
    r"(const|dynamic|reinterpret|static)_cast|w?char\d*_t"
)
# A declaration's own names, and those that may be types or macros.
_TAKEN_ARGUMENT = re.compile(r"context|result\d*|\w+_t|opkiln\w*|[A-Z]\w*")
# The front end's, and those whose NAME.h or -lNAME would hide the system's from a program.
_TAKEN_LIBRARY = re.compile(
    r"opkiln|okl(_\w*)?|front|abi|tiers|assert|complex|ctype|errno|features|fenv|float|inttypes|limits|locale|malloc|"
    "math|memory|pthread|sched|setjmp|signal|std(align|arg|atomic|bool|def|int|io|lib)|strings?|threads|time|unistd|"
    "wchar|c|m|dl|rt|gcc|cuda|cudart",
    re.IGNORECASE,
)


def stem(text: str) -> str:
    """A letter that is not ASCII becomes its code, so that two such names stay apart."""
    spelt = "".join(f"u{ord(each):04x}" if each.isalnum() and not each.isascii() else each for each in text)
    return re.sub(r"\W", "_", spelt, flags=re.ASCII).strip("_")


def unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def argument(text: str) -> str:
    name = stem(text)
    name = name if name[:1].isalpha() else f"argument{name}"
    return f"{name}_" if _KEYWORD.fullmatch(name) or _TAKEN_ARGUMENT.fullmatch(name) else name


def commented(line: str) -> str:
    plain = "".join(each if each.isprintable() else " " for each in line).replace("\\", "/")
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", plain)


def check_library(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name) or _TAKEN_LIBRARY.fullmatch(name):
        raise ArgumentError(f"{name!r} cannot name the library. Choose a C identifier of your own, such as my_kernels.")


def check_public(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ArgumentError(f"two things would be called {name} in C. Rename an op, or export it apart.")
        if _KEYWORD.fullmatch(name):
            raise ArgumentError(f"{name} is a word of C or C++. Rename the op, or give another --name.")
