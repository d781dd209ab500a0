"""What reads a compiler's files and a user's sources, against what a real compiler makes of them."""

import ctypes
import os
import subprocess

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from opkiln._build.compilers import C
from opkiln._sources import debug_info, depfiles, flags, hosts, prototypes, scan

# An example is a batch, and one run of the compiler. Shrinking one would take minutes.
IN_BATCHES = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 4)), phases=[Phase.generate])


def batches(strategy, size):
    return st.lists(strategy, min_size=size, max_size=size)


NAME_PIECES = [*" \t#$:%=;'*?[]|&(){}~-.a内", "$$", "  ", "\\", "\\\\", "\x0c", "\xa0", os.fsdecode(b"\xff")]


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.extensions)])
@IN_BATCHES
@given(names=batches(st.lists(st.sampled_from(NAME_PIECES), min_size=1, max_size=6).map("".join), 60))
def test_a_depfile_gives_back_the_names_that_were_read(tmp_path_factory, compiler, names):
    folder = tmp_path_factory.mktemp("depfile")
    if compiler == "clang":  # it writes a slash for each backslash
        names = [name.replace("\\", "") for name in names]
    headers = [folder / f"{number}{name}" / "a.h" for number, name in enumerate(names)]
    for number, header in enumerate(headers):
        header.parent.mkdir()
        header.write_text(f"int v{number};")
    (build := folder / "build").mkdir()
    (build / "a.c").write_bytes(b"".join(b'#include "%b"\n' % os.fsencode(header) for header in headers))
    subprocess.run([compiler, "-w", "-MM", "-MF", "a.d", "a.c"], cwd=build, check=True)
    assert depfiles.reported(build / "a.d", build) == list(map(str, headers))


@IN_BATCHES
@given(
    names=batches(
        st.lists(st.sampled_from([*" \t#$%'\"()<>.a内\\", "End of search list"]), max_size=4).map("".join), 20
    )
)
def test_a_compilers_listing_gives_back_its_search_folders(tmp_path_factory, names):
    folders = [tmp_path_factory.mktemp("searched") / f"a{name}" for name in names]
    for folder in folders:
        folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPATH", os.pathsep.join(map(str, folders)))
        assert hosts.find(C, None, os.uname().machine).system_dirs[: len(folders)] == list(map(str, folders))


# Each has balanced quotes and comments, and hides or shows a word.
TEXT_PIECES = [
    *("word", "1'000", "0x1'f'f", "x", "/", "*", "\n", "\r\n", "\r"),
    *("// hidden ' \" /*\n", "// hidden \\\n hidden\n", "/* hidden \" ' // \n */", "/*/ hidden */", "/\\\n* hidden */"),
    *('"// shown"', '"/* shown"', r'"\" // shown"', r'"\\"', "'\"'", r"'\''", "'/*'", "u8'\"'", r"'\x22'"),
    *('R"(" // shown)"', 'R"x()" /* shown\n)x"', 'LR"(\\)"', 'FOOR"("'),
]


@IN_BATCHES
@given(batches(st.lists(st.sampled_from(TEXT_PIECES), max_size=8).map(" ".join), 60))
def test_comments_are_what_the_preprocessor_takes_them_for(texts):
    text = " next\n".join(texts) + "\n"
    command = ["g++", "-std=c++17", "-w", "-E", "-P", "-x", "c++", "-"]
    expected = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout.decode()
    assert scan.code(text).split() == expected.split()
    assert "shown" not in scan.without_literals(text)


PLAIN_TYPES = [
    *("float", "double", "bool", "size_t", "ssize_t", "ptrdiff_t", "uintptr_t", "std::int64_t", "std::size_t"),
    *(f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)),
    *("int", "signed", "unsigned", "signed char", "unsigned char", "short", "short int", "unsigned short"),
    *("long", "long int", "signed long", "unsigned long", "long long", "long long int", "unsigned long long int"),
]
OTHER_TYPES = ["long double", "real", "pair", "struct pair", "box<int>", "box<int *>", "unsigned __int128", "REAL"]
# The compiler's own word for a type, and for what it points to.
DESCRIBING = """
#include <cstdint>
#include <cstdio>
#include <stddef.h>
#include <sys/types.h>
#include <type_traits>
typedef float real;
#define REAL double
#define API __attribute__((visibility("default")))
struct pair { int a, b; };
template <class T> struct box { T held; };
template <class T> void tell() {
    using Held = std::remove_all_extents_t<std::remove_pointer_t<std::remove_reference_t<T>>>;
    const char *kind = std::is_same_v<std::remove_cv_t<Held>, bool> ? "bool"
        : std::is_floating_point_v<Held> ? "float" : std::is_signed_v<Held> ? "int"
        : std::is_unsigned_v<Held> ? "uint" : "other";
    bool points = std::is_pointer_v<T> || std::is_reference_v<T>;
    printf("%s%zu%s ", kind, 8 * sizeof(Held), !points ? "" : std::is_const_v<Held> ? "*const" : "*");
}
template <class R, class... P> void tell(R (*)(P...)) { tell<R>(), (tell<P>(), ...), puts(""); }
"""


@st.composite
def specifiers(draw, types):
    name = draw(st.sampled_from(types))
    words = name.split() if name in PLAIN_TYPES else [name]
    return " ".join(draw(st.permutations(words + draw(st.sampled_from([[], [], ["const"], ["volatile"]])))))


@st.composite
def definitions(draw):
    """A function named NAME, and whether its types are all plain."""
    is_plain = draw(st.sampled_from([True, True, False]))
    types = specifiers(PLAIN_TYPES if is_plain else PLAIN_TYPES[:3] + OTHER_TYPES)
    shapes = ["", " p#", " p#", "*p#", " *", " * const p#", " *__restrict__ p#", " &p#", " p#[]", " p#[2 * 2][3]"]
    parameters = [
        draw(types) + draw(st.sampled_from(shapes)).replace("#", str(number))
        for number in range(draw(st.integers(0, 4)))
    ]
    parameters += draw(st.sampled_from([[], ["int last = 2 * 3"]]))
    listed = draw(st.sampled_from([",", ", ", ",\r\n", ", /* int, */ ", ", // )\n"])).join(parameters)
    before = draw(st.sampled_from(["", "API ", "[[nodiscard]] ", "__attribute__((noinline)) "]))
    decoy = draw(st.sampled_from(["", '"void NAME(int x) {";', "/* void NAME() { */"]))
    return f'extern "C" {before}{draw(types)} NAME({listed}) {{ {decoy} throw 0; }}', is_plain


def described(ctype):
    kind = {"f": "float", "d": "float", "?": "bool"}.get(ctype._type_) or "u" * (ctype(-1).value > 0) + "int"
    return f"{kind}{8 * ctypes.sizeof(ctype)}"


@IN_BATCHES
@given(drawn=batches(definitions(), 30))
def test_a_prototype_is_the_compilers_or_is_not_read(tmp_path_factory, drawn):
    folder = tmp_path_factory.mktemp("prototypes")
    text = "\n".join(definition.replace("NAME", f"f{number}") for number, (definition, _) in enumerate(drawn))
    main = "".join(f"tell(f{number});" for number in range(len(drawn)))
    (folder / "a.cpp").write_text(f"{DESCRIBING}{text}\nint main() {{ {main} }}")
    subprocess.run(["g++", "-std=c++17", "-g", "-w", "a.cpp"], cwd=folder, check=True)
    lines = subprocess.check_output([folder / "a.out"], text=True).splitlines()
    recorded = debug_info.read(folder / "a.out")
    for number, ((definition, is_plain), line) in enumerate(zip(drawn, lines, strict=True)):
        stored = recorded[f"f{number}"]
        for found in (prototypes.find(f"f{number}", [DESCRIBING + text]), stored and prototypes.from_stored(stored)):
            if found is None:
                assert not is_plain, definition
                continue
            result, *expected = line.split()
            assert described(found.result) == result, definition
            for parameter, truth in zip(found.parameters, expected, strict=True):
                held, star, constant = truth.partition("*")
                if not star:
                    assert described(parameter.ctype) == held, definition
                    continue
                assert (parameter.ctype, parameter.is_written) == (ctypes.c_void_p, not constant), definition
                assert parameter.dtype == held.replace("bool8", "bool") or not (parameter.dtype or is_plain), definition


@pytest.mark.parametrize(
    "text",
    [
        "void f(int a\n#ifdef WIDE\n, int b\n#endif\n) {}",
        "#ifdef WIDE\ndouble f(void) {}\n#else\nfloat f(void) {}\n#endif",
        "#ifdef WIDE\ndouble\n#else\nfloat\n#endif\nf(void) {}",
        "#ifdef WIDE\nlong\n#endif\nint f(void) {}",
        "void f(int a, ...) {}",
        "void f(unsigned __int128) {}",
        "void f(int (*callback)(int)) {}",
        'DEFINE(f) const char *usage = "; int f(int x) {";',
    ],
)
def test_what_is_conditional_or_unusual_is_not_read(text):
    assert prototypes.find("f", [text]) is None


WORDS = [
    "-O2",
    "-DA=b c",
    "-D",
    "-U",
    "-I",
    "-Iinc",
    "-isystem",
    "-include",
    "-Xlinker",
    "-L",
    "-l",
    "a",
    "-",
    "@a",
    "内",
]


@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_flags_that_are_spelt_again_mean_the_same_from_any_folder(tmp_path_factory, words):
    base = tmp_path_factory.getbasetemp()
    for parse in (flags.for_compiler, flags.for_linker):
        parsed = parse([*words, "last"], base / "here")
        assert parse(flags.spelt(parsed), base / "there") == parsed
        assert str(base) not in repr(flags.without_paths(parsed))
