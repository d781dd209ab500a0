"""Names, paths, flags and template values either mean just themselves, or are refused."""

import json
import subprocess

import pytest

import opkiln
from opkiln import cpp_extension

AWKWARD = "a b$c'd\"e:f#g 内核;$(touch x)`touch x`|*=,"


@pytest.fixture(params=["gcc", pytest.param("clang", marks=pytest.mark.extensions)])
def compiler(request, tree, monkeypatch):
    monkeypatch.setenv("CC", str(tree.logging(request.param)))
    return request.param


def test_awkward_paths_and_encodings(tree, compiler, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tree.folder / AWKWARD / "cache"))
    header = tree.write(f"{AWKWARD}/-in c/n 内.h", "#define N 1")
    source = tree.folder / AWKWARD / "-my $op.c"
    source.write_bytes(b'\xef\xbb\xbf#include "n \xe5\x86\x85.h"\r\n// \xff\r\nint a(void) {\r\n  return N;\r\n}\r\n')
    (tree.folder / "-b\\.c.J2").write_bytes(b"\xef\xbb\xbf// \xc4\xda\xba\xcb\rint b(void) { return {{ 2 }}; }\r")
    (tree.folder / "c.c").write_bytes(b"// old Macintosh\rint c(void) { return 3; }\r")
    builder = opkiln.SourceBuilder("int", [source, "-b\\.c.J2", "c.c"], include_dirs=[header.parent])
    assert (builder.load().a(), builder.load().b(), builder.load().c()) == (1, 2, 3)
    header.write_text("#define N 2")
    tree.calls()
    assert (builder.load().a(), tree.compiled()) == (2, ["-my $op.c"])
    assert not list(tree.sandbox.folder.rglob("x"))


@pytest.mark.parametrize("folder", ["tab\there", "back\\slash\\ "])
def test_a_folder_that_not_every_compiler_can_report(tree, compiler, folder):
    tree.write("a.c", "#include <n.h>\nint a(void) { return N; }")
    builder = opkiln.SourceBuilder("a", "a.c", include_dirs=[folder])
    for number in (1, 2):
        tree.write(f"{folder}/n.h", f"#define N {number}")
        if compiler == "clang" and "\\" in folder:
            with pytest.raises(opkiln.BuildError, match=r"there is no such file.*backslash"):
                builder.load()
        else:
            assert builder.load().a() == number


def test_flags_and_template_values_arrive_as_they_are(tree):
    text = f'{AWKWARD}\n"; int planted = 1; /* {{{{ 7 * 7 }}}} ??/ \\'
    tree.write("a.c.j2", "const char *value(void) { return {{ text | c_string }}; }")
    tree.write("b.c", "const char *flag(void) { return FLAG; }")
    flag = f"-DFLAG={json.dumps(AWKWARD, ensure_ascii=False)}"
    library = opkiln.load_sources("a", ["a.c.j2", "b.c"], context={"text": text}, cflags=[flag])
    assert (library.value().decode(), library.flag().decode()) == (text, AWKWARD)


def test_a_response_file_within_one_is_tracked(tree):
    tree.write("a.c", "int a(void) { return N; }")
    tree.write("outer", "-Wall @inner")
    for number in (1, 2):
        tree.write("inner", f"-DN={number}")
        assert opkiln.load_sources("a", "a.c", cflags=["@outer"]).a() == number


def test_a_set_of_sources_has_one_order(tree):
    names = [tree.write(f"{letter}.c", "").name for letter in "abcdefgh"]
    assert list(opkiln.SourceBuilder("a", set(names)).render()) == names


@pytest.mark.parametrize(
    ("name", "sources", "options", "words"),
    [
        *((name, "a.c", {}, "must be a C identifier") for name in ("../a", "内核", "a\n", 'a"', "-a", "a$")),
        ("a", "a\0.c", {}, "holds a line break or a null"),
        ("a", "new\nline/a.c", {}, "holds a line break or a null"),
        ("a", "linked/a.c", {}, "holds a line break or a null"),
        ("a", "a.c", {"include_dirs": ["linked"]}, "holds a line break or a null"),
        ("a", "a.c", {"cflags": ["-DA=1\nbuild x: run"]}, "holds a line break or a null"),
        ("a", "a.c", {"ldflags": ["-l\0"]}, "holds a line break or a null"),
        ("a", "a.c", {"cflags": ["-MF", "../x"]}, "-MF .* opkiln"),
        ("a", "a.c", {"cflags": ["-MMD"]}, "-MMD .* opkiln"),
        ("a", "a.c", {"ldflags": ["-o", "../x"]}, "-o .* opkiln"),
        ("a", "a.c", {"cflags": ["@endless"]}, "endless includes itself"),
        ("a", "@a.c", {}, "Rename it without the @"),
        ("a", "wide.c", {}, "wide.c is in UTF-16"),
        ("a", "wide.c.j2", {}, "wide.c.j2 is in UTF-16"),
        ("a", "a.c.j2", {"context": {"text": "\ud800"}}, "surrogate"),
        ("a", "up.c.j2", {}, r"\.\./hook"),
        ("a", "build.ninja.j2", {}, "no known language"),
        ("a", "a.c", {"context": ["text"]}, "context must be a dict"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_before_any_compiler_runs(tree, name, sources, options, words):
    for file in ("a.c", "new\nline/a.c", "build.ninja.j2"):
        tree.write(file, "")
    (tree.folder / "linked").symlink_to("new\nline")
    tree.write("endless", "@endless")
    tree.write("a.c.j2", "{{ text }}")
    tree.write("up.c.j2", "{% include '../hook' %}")
    for file in ("wide.c", "wide.c.j2"):
        (tree.folder / file).write_text("int a;", encoding="utf-16")
    with pytest.raises(opkiln.OpkilnError, match=words):
        opkiln.load_sources(name, sources, **options)
    assert tree.calls() == []


def test_inline_bindings_hold_only_names_and_strings(tree):
    for name in ('f", f); planted(); m.def("g', "f\n", "f // "):
        with pytest.raises(opkiln.ArgumentError, match="name of a C\\+\\+ function"):
            cpp_extension.load_inline("a", "", functions=[name])
    text = f"{AWKWARD}\n\x1b??/ \\"
    tree.write(
        "a.cpp",
        """
        #include <stdio.h>
        struct { void def(const char *name, void (*)(), const char *text) { printf("%s %s", name, text); } } m;
        #define PYBIND11_MODULE(name, m) int main()
        namespace n { template <class T, int> void f() {} }
        """
        + "\n".join(cpp_extension._bindings({"n::f<float, 2>": text}, wrapped=False)),
    )
    subprocess.run(["g++", "-trigraphs", "a.cpp"], check=True)
    assert subprocess.check_output(["./a.out"]).decode() == f"n::f<float, 2> {text}"
