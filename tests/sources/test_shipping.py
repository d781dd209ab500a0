"""A SourceBuilder in a wheel and in the report."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from opkiln import _cli

BUILDERS = """
    import opkiln

    class Answer(opkiln.SourceBuilder):
        NAME = "answer"
        def sources(self): return ["answer.c"]

    class OnNPU(opkiln.SourceBuilder):
        def sources(self): return ["kernel.asc"]
"""


@pytest.fixture
def site(tree, monkeypatch):
    """An installed package, whose builders are registered."""
    tree.write("site/shipped/__init__.py", BUILDERS)
    tree.write("site/shipped/answer.h", "#include <stdint.h>\n#define ANSWER 42")
    tree.write("site/shipped/kernel.asc", "")
    tree.write(
        "site/shipped/answer.c",
        """
        #include "answer.h"
        int answer(void) { return ANSWER; }
        int has_avx2(void) {
        #ifdef __AVX2__
            return 1;
        #endif
            return 0;
        }
        """,
    )
    tree.write("site/shipped-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: shipped\nVersion: 1\n")
    points = "[opkiln.sources]\nanswer = shipped:Answer\non_npu = shipped:OnNPU\n"
    tree.write("site/shipped-1.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend(tree.folder / "site")
    monkeypatch.setenv("PYTHONPATH", str(tree.folder / "site"))
    yield tree.folder / "site"
    sys.modules.pop("shipped", None)


def report(*arguments, **environment):
    command = [sys.executable, "-m", "opkiln", "report", "--json", "--backend", "cpu", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["backends"]["cpu"]["ops"]


def test_a_wheel_serves_with_no_compiler_until_a_header_changes(tree, site, capsys):
    from opkiln.builders.cpu import targets

    assert _cli.main(["wheel", "answer", "--out", "dist"]) == 0
    with zipfile.ZipFile(capsys.readouterr().out.strip()) as wheel:
        wheel.extractall(site)
        assert not any(b"/usr/" in wheel.read(name) for name in wheel.namelist() if name.endswith(".json"))
    use = "import shipped; library = shipped.Answer().load(); print(library.answer(), library.has_avx2(), library)"
    bare = {"CC": None, "PATH": "", "OPKILN_CACHE_DIR": tree.folder / "empty"}
    printed = tree.sandbox.run(use, **bare)
    assert printed.startswith(f"42 {int('avx2' in targets.runnable())} ")
    assert f"{site}/opkiln_prebuilt/" in printed
    tree.write("site/shipped/answer.h", "#define ANSWER 43")
    assert "is stale: a header has changed" in tree.sandbox.error(use, **bare)
    assert _cli.main(["wheel", "on_npu", "--out", "dist"]) == 1
    assert "OnNPU is for the npu backend" in capsys.readouterr().err


@pytest.mark.extensions
def test_the_report_follows_a_registered_builder(tree, site):
    ops = report()
    assert (ops["answer"]["state"], ops["on_npu"]["state"]) == ("buildable", "not implemented")
    assert "no working C compiler" in report(PATH="", CC="")["answer"]["reason"]
    named = report("--require", "shipped:Answer", "--verify")["shipped:Answer"]
    assert (named["state"], named["verified"]["passed"]) == ("cached", True)
