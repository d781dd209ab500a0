"""A function is called with the types that it was compiled with, or not at all."""

import ctypes
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln._build import cache

TWICE = "float f(float x) { return 2 * x; }\n"
BY_MACRO = "#define MAKE(name) double name(double x) { return 2 * x; }\nMAKE(f)\n"
# In each, f doubles a double, and the text has something else to say.
MISLEADING = {
    "flag": ({"a.c": TWICE}, ["-Dfloat=double"]),
    "flag for the preprocessor": ({"a.c": TWICE}, ["-Wp,-Dfloat=double"]),
    "header": ({"a.c": f'#include "a.h"\n{TWICE}', "a.h": "#define float double"}, []),
    "forced header": ({"a.c": TWICE, "a.h": "#define float double"}, ["-include", "a.h"]),
    "dead code": ({"a.c": f"#if 0\n{TWICE}#endif\n{BY_MACRO}"}, []),
    "in a header": ({"a.c": f'#ifdef OLD\n{TWICE}#endif\n#include "a.h"', "a.h": BY_MACRO}, []),
    "renamed": ({"a.c": f"{BY_MACRO}#define f old\n{TWICE}"}, []),
    "typedef": ({"a.c": "typedef double bool;\nbool f(bool x) { return 2 * x; }"}, ["-std=c11"]),
    "overload": ({"a.cpp": f'extern "C" {{\n{BY_MACRO}}}\nnamespace n {{ {TWICE} }}'}, []),
}


def loaded(tree, files, cflags=(), **options):
    for name, text in files.items():
        tree.write(name, text)
    return opkiln.load_sources("a", [name for name in files if not name.endswith(".h")], cflags=cflags, **options)


def forget_prototypes(library, tree, monkeypatch):
    """Makes its entry what the first release stored, and leaves no way to build another."""
    file = Path(library.__file__).with_name(cache.MANIFEST)
    manifest = json.loads(file.read_text())
    del manifest["exports"]["prototypes"]
    file.write_text(json.dumps(manifest | {"checksum": cache.checksum(manifest)}))
    monkeypatch.setenv("OPKILN_JIT", "0")


@pytest.mark.parametrize("case", MISLEADING)
def test_misleading_text_gives_the_compilers_types_or_a_refusal(tree, monkeypatch, case):
    library = loaded(tree, *MISLEADING[case])
    assert library.f(0.1) == 0.2
    forget_prototypes(library, tree, monkeypatch)
    with pytest.raises(opkiln.ArgumentError, match="Set its argtypes and restype"):
        loaded(tree, *MISLEADING[case]).f(0.1)


def test_an_older_entry_serves_where_its_text_is_plain(tree, monkeypatch, capfd):
    text = f"""
        #define API __attribute__((visibility("default")))
        #define WIDE long
        API {TWICE}
        #ifndef SKIP
        int guarded(int x) {{ return x + N; }}
        #endif
        API WIDE *second(WIDE *x, float z[N], const WIDE *y) {{ return x + 1; }}
        WIDE int wide(void) {{ return 1L << 40; }}
    """
    forget_prototypes(loaded(tree, {"a.c": text}, ["-DN=1"]), tree, monkeypatch)
    library = loaded(tree, {"a.c": text}, ["-DN=1"])
    assert (library.f(1.5), library.guarded(1), library.wide.argtypes) == (3, 2, None)
    assert library.second(16, None, None) == 24
    assert library is loaded(tree, {"a.c": text}, ["-DN=1"])
    assert capfd.readouterr().err.count("an earlier opkiln built a") == 1


TYPES = """
    #include <stdint.h>
    typedef REAL real;
    typedef unsigned char byte;
    typedef float four __attribute__((vector_size(16)));
    enum side { LEFT = -1, RIGHT = 1 };
    real first(const real *x, enum side side) { return side * x[0]; }
    int first_byte(const byte *x) { return x[0]; }
    int code(char c) { return c; }
    four vector(four x) { return x; }
    float old_style(x) float x; { return x; }
    int variadic(int x, ...) { return x; }
"""


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.extensions)])
@pytest.mark.parametrize(("cflags", "ldflags"), [([], []), (["-g1", "-flto"], ["-s", "-Wl,--gc-sections,--strip-all"])])
def test_typedefs_enums_and_flags_count(tree, monkeypatch, compiler, cflags, ldflags):
    monkeypatch.setenv("CC", compiler)
    library = loaded(tree, {"a.c": TYPES}, ["-DREAL=double", "-funsigned-char", *cflags], ldflags=ldflags)
    assert (library.first(np.array([0.1]), -1), library.code(200)) == (-0.1, 200)
    assert library.first_byte(np.array([7], np.int64)) == 7
    with pytest.raises(opkiln.ArgumentError, match="'x' points to float64, but the tensor is float32"):
        library.first(np.ones(2, np.float32), 1)
    assert [getattr(library, name).argtypes for name in ("vector", "old_style", "variadic")] == [None] * 3


def test_a_function_from_an_archive_is_not_taken_for_dead_code(tree):
    tree.write("b.c", BY_MACRO)
    subprocess.run("gcc -fPIC -c b.c && ar rc libb.a b.o", shell=True, check=True)
    files = {"a.c": f"#ifdef OLD\n{TWICE}#endif\nint g(void) {{ return 1; }}"}
    library = loaded(tree, files, ldflags=["-Wl,-u,f", "libb.a"])
    assert (library.g(), library.f.argtypes) == (1, None)


def test_a_headers_type_counts_even_if_the_code_is_the_same(tree):
    files = {"a.c": '#include "a.h"\nT same(T x) { return x; }'}
    kinds = [loaded(tree, files | {"a.h": f"#define T {kind}"}).same.restype for kind in ("int", "unsigned")]
    assert kinds == [ctypes.c_int, ctypes.c_uint]


def test_a_warm_load_has_the_types_and_starts_no_process(tree):
    assert loaded(tree, *MISLEADING["flag"]).f(0.1) == 0.2
    code = f"""
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and os._exit(3))
        assert opkiln.load_sources("a", {str(tree.folder / "a.c")!r}, cflags=["-Dfloat=double"]).f(0.1) == 0.2
        assert "elftools" not in sys.modules
    """
    tree.sandbox.run(code)


def test_debug_information_stays_only_if_it_is_asked_for(tree):
    files = [Path(loaded(tree, {"a.c": TWICE}, cflags).__file__).read_bytes() for cflags in ([], ["-g"])]
    assert [bytes(tree.folder) in each for each in files] == [False, True]
