import ctypes
import importlib.util
import json
import subprocess

import numpy as np
import pytest
import torch

import opkiln
from opkiln import _cli

FUNCTIONS = """
    #include <stddef.h>
    #include <stdint.h>
    #define API __attribute__((visibility("default")))
    struct pair { int a, b; };

    /* void axpy(int wrong) { } */
    API void axpy(float *restrict y, const float x[], float a, int64_t n) {
        for (int64_t i = 0; i < n; i++) y[i] += a * x[i];
    }
    double total(const double *x, unsigned long n) { double sum = 0; while (n--) sum += x[n]; return sum; }
    int64_t next(int64_t x, int8_t step) { return x + step; }
    const char *rest(const char *text) { return text ? text + 1 : "none"; }
    long double halved(long double x) { return x / 2; }
    int sum(struct pair *both) { return both->a + both->b; }
    int first_bytes(const unsigned *u, const size_t *z, const uint16_t *h, const void *v) { return *u + *z + *h; }
    static int hidden(void) { return 1; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = tmp_path_factory.mktemp("functions") / "functions.c"
    source.write_text(FUNCTIONS)
    return opkiln.load_sources("functions", [source])


def test_arguments_are_converted_as_the_prototypes_say(library):
    y = np.ones(5, np.float32)
    assert library.axpy(y, torch.arange(5.0), 0.5, 5) is None
    assert y.tolist() == [1, 1.5, 2, 2.5, 3]
    assert library.total(np.array([0.1, 0.2]), 2) == 0.2 + 0.1
    assert library.next(1 << 40, -1) == (1 << 40) - 1
    assert (library.rest("abc"), library.rest(None)) == (b"bc", b"none")
    assert library.sum(ctypes.byref((ctypes.c_int * 2)(3, 4))) == 7


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((np.ones(4), np.ones(4, np.float32), 1, 4), "'y' points to float32, but the tensor is float64"),
        ((torch.ones(4), torch.ones(8)[::2], 1, 4), "'x' is not contiguous"),
        ((np.frombuffer(bytes(16), np.float32), torch.ones(4), 1, 4), "'y' is not a pointer to const"),
        ((torch.ones(4, device="meta"), torch.ones(4), 1, 4), "'y' is on the meta device"),
        ((np.zeros(17, np.uint8)[1:].view(np.float32), torch.ones(4), 1, 4), "'y' does not start at a multiple of 4"),
        (("text", torch.ones(4), 1, 1), "a string may not change"),
        ((torch.ones(4), "text", 1, 1), "'x' points to float32, not to text"),
        (([1.0], torch.ones(4), 1, 4), "'y' must be a tensor"),
        ((torch.ones(4), torch.ones(4), 1, 4.0), "'n' must be an integer"),
        ((torch.ones(4), torch.ones(4), 1, 1 << 63), "does not fit in 64 bits"),
        ((torch.ones(4),), "takes 4 arguments, but got 1"),
    ],
)
def test_a_bad_argument_is_named(library, arguments, words):
    with pytest.raises(opkiln.ArgumentError, match=words):
        library.axpy(*arguments)


def test_unsigned_pointers_are_checked_too(library):
    good = [np.ones(1, np.uint32), np.ones(1, np.uintp), torch.ones(1, dtype=torch.bfloat16), np.ones(2, complex)]
    assert library.first_bytes(*good) == 2 + 0x3F80
    for position, words in enumerate(["'u' points to uint32", "'z' points to uint64", "'h' points to uint16"]):
        with pytest.raises(opkiln.ArgumentError, match=words):
            library.first_bytes(*good[:position], np.ones(4, np.float32), *good[position + 1 :])
    with pytest.raises(opkiln.ArgumentError, match="'v' has the dtype object"):
        library.first_bytes(*good[:3], np.array([None]))


def test_a_changed_prototype_counts_even_if_the_code_is_the_same(tree):
    for kind in ("int", "unsigned"):
        tree.write("a.c", f"{kind} same({kind} x) {{ return x; }}")
        library = opkiln.load_sources("same", "a.c")
    assert library.same(1 << 31) == 1 << 31


def test_autograd_hears_of_a_write_and_not_of_a_read(library):
    y, x = torch.ones(4), torch.ones(4)
    library.axpy(y, x, 1, 4)
    assert (y._version, x._version) == (1, 0)


def test_a_prototype_that_cannot_be_read_is_never_guessed(library):
    with pytest.raises(opkiln.ArgumentError, match="Set its argtypes and restype"):
        library.halved(3.0)
    library.halved.argtypes, library.halved.restype = [ctypes.c_longdouble], ctypes.c_longdouble
    assert library.halved(3.0) == 1.5
    with pytest.raises(AttributeError, match="must not be static"):
        library.hidden()


def test_c_and_cxx_link_together_each_with_its_own_standard(tree):
    tree.write("a.c", "long c_standard(void) { return __STDC_VERSION__; }")
    tree.write(
        "b.cpp",
        """
        extern "C" long c_standard();
        extern "C" {
        long both() noexcept { try { throw c_standard(); } catch (long c) { return c * 1000000 + __cplusplus; } }
        }
        """,
    )
    library = opkiln.load_sources("mixed", ["a.c", "b.cpp"], cflags=["-std=c99", "-std=c++14", "-Werror"])
    assert library.both() == 199901_201402


def test_templates_are_rendered_with_their_context(tree):
    tree.write("parts/body.j2", "return {{ factor }} * x + OFFSET + EXTRA;")
    tree.write("parts/offset.h", "#define OFFSET 1")
    tree.write("extra.h.j2", "#define EXTRA {{ factor * 100 }}")
    tree.write(
        "parts/times.c.j2",
        """
        #include "offset.h"
        #include "extra.h"
        {% for type in types %}
        {{ type }} times_{{ type }}({{ type }} x) { {% include "body.j2" %} }
        {% endfor %}
        """,
    )
    sources = ["parts/times.c.j2", "extra.h.j2"]
    for factor in (2, 3):
        library = opkiln.load_sources("times", sources, context={"types": ["int", "float"], "factor": factor})
        assert (library.times_int(10), library.times_float(0.5)) == (110 * factor + 1, 100.5 * factor + 1)
    with pytest.raises(opkiln.BuildError, match=r"body.j2:1 cannot be rendered.*'factor' is undefined.*context"):
        opkiln.load_sources("times", sources, context={"types": ["int"]})


BUILDER = """
    import opkiln

    class AnswerBuilder(opkiln.SourceBuilder):
        NAME = "answer"

        def __init__(self):
            super().__init__(name=self.NAME)

        def sources(self):
            return ["csrc/answer.c"]

        def include_paths(self):
            return ["csrc/includes", ""]

        def cxx_args(self):
            return ["-D", "SECOND=2"]

        def extra_ldflags(self):
            return ["-Wl,--defsym=alias=answer"]
"""


@pytest.fixture
def builder_class(tree):
    tree.write("package/csrc/includes/first.h", "#define FIRST 40")
    tree.write("package/csrc/answer.c", "#include <first.h>\nint answer(void) { return FIRST + SECOND; }")
    spec = importlib.util.spec_from_file_location("answers", tree.write("package/answers.py", BUILDER))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(__import__("sys").modules, "answers", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        yield module.AnswerBuilder


def test_a_subclass_has_deepspeeds_hooks_with_paths_from_its_own_file(builder_class):
    builder = builder_class()
    assert (builder.name, builder.backend, builder.is_compatible(verbose=True)) == ("answer", "cpu", True)
    library = builder.load(verbose=False)
    assert (library.answer(), ctypes.CDLL(library.__file__).alias()) == (42, 42)
    assert library is builder_class().load()


def test_a_subclass_can_refuse(builder_class):
    refusing = type("Refusing", (builder_class,), {"is_compatible": lambda self, verbose=False: False})
    refusing.__module__ = "answers"
    with pytest.raises(opkiln.BuildError, match="its own is_compatible"):
        refusing().load()


def test_the_command_line_builds_and_shows_a_builder(builder_class, capsys):
    assert _cli.main(["build", "answers:AnswerBuilder", "--target", "baseline"]) == 0
    assert ctypes.CDLL(capsys.readouterr().out.strip()).answer() == 42
    assert _cli.main(["show", "answers:AnswerBuilder"]) == 0
    assert "return FIRST + SECOND" in capsys.readouterr().out


def test_compile_commands_can_be_run(tree):
    tree.write("inc/n.h", "#define N 1")
    tree.write("a.c", "#include <n.h>\nint a(void) { return N + M; }")
    tree.write("b.c.j2", "int b(void) { return {{ 1 + 1 }}; }")
    builder = opkiln.SourceBuilder("ab", ["a.c", "b.c.j2"], include_dirs=["inc"], cflags=["-DM=2"])
    commands = json.loads(builder.compile_commands("ide").read_text())
    assert [each["file"] for each in commands] == [str(tree.folder / "a.c"), str(tree.folder / "ide/ab-rendered/b.c")]
    for each in commands:
        subprocess.run(each["arguments"], cwd=each["directory"], check=True)


@pytest.mark.parametrize(
    ("name", "sources", "options", "words"),
    [
        ("my-op", ["a.c"], {}, "must be a C identifier"),
        ("op", [], {}, "has no source"),
        ("op", ["missing.c"], {}, "missing.c cannot be read"),
        ("op", ["a.c", "a.h"], {}, "a.h is a header"),
        ("op", ["a.rs"], {}, "no known language"),
        ("op", ["a.cu", "a.asc"], {}, "has sources for cuda and npu"),
        ("op", ["a.cu"], {"backend": "cpu"}, "a.cu is for the cuda backend"),
        ("op", ["a.c"], {"cflags": [3]}, "must hold strings or paths"),
        ("op", ["a.c"], {"cflags": ["-I"]}, "needs a value"),
    ],
)
def test_a_bad_request_is_explained(tree, name, sources, options, words):
    for suffix in ("c", "h", "rs", "cu", "asc"):
        tree.write(f"a.{suffix}", "")
    with pytest.raises(opkiln.ArgumentError, match=words):
        opkiln.load_sources(name, sources, **options)
    assert tree.calls() == []


def test_an_undefined_symbol_is_named(tree):
    tree.write("a.c", "int elsewhere(void);\nint a(void) { return elsewhere(); }")
    with pytest.raises(opkiln.BuildError, match=r"undefined symbol: elsewhere.*missing from the build"):
        opkiln.load_sources("a", "a.c")


def test_too_old_a_libstdcxx_is_shown_with_both_versions(tree):
    """The library is linked against a later release than the one that torch has loaded."""
    tree.write("future/f.c", "int from_the_future(void) { return 1; }")
    tree.write("future/versions", "GLIBCXX_3.4.99 { from_the_future; };")
    link = "gcc -shared -fPIC f.c -o libfuture.so -Wl,-soname,libstdc++.so.6,--version-script=versions"
    subprocess.run(link.split(), cwd="future", check=True)
    tree.write("a.c", "int from_the_future(void);\nint a(void) { return from_the_future(); }")
    words = r"needs GLIBCXX_3\.4\.99, but this process has loaded /\S+, which ends at GLIBCXX_3\.4\.\d\d\. Update"
    with pytest.raises(opkiln.BuildError, match=words):
        opkiln.load_sources("a", "a.c", ldflags=["-Lfuture", "-lfuture"])


def test_a_compiler_too_old_for_the_standard_is_passed_over_or_named(tree, monkeypatch):
    real = tree.logging("gcc")
    refusal = 'case "$*" in *-std=c17*) echo "gcc: error: unrecognized option -std=c17" >&2; exit 1;; esac'
    old = tree.script("bin/gcc", f'{refusal}\nexec {real} "$@"')
    tree.write("a.c", "long a(void) { return __STDC_VERSION__; }")
    builder = opkiln.SourceBuilder("a", "a.c", cflags=["-std=c17"])
    monkeypatch.setenv("CC", str(old))
    with pytest.raises(opkiln.SettingError, match=r"CC=.* is gcc [\d.]+, and fails a trial build -std=c17") as raised:
        builder.load()
    assert builder.reason == str(raised.value)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(old.parent))
    assert "fails a trial build -std=c17" in builder.reason
    (tree.folder / "bin/gcc-14").symlink_to(real)
    assert builder.load().a() == 201710
