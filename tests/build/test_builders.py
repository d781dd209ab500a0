"""get_builder, missing toolchains and ops, and bad settings."""

import textwrap

import numpy as np
import pytest
from opkiln.builders import CPUOpBuilder

import opkiln
from opkiln import lang as kl

X = np.arange(5, dtype=np.float32)


@pytest.fixture
def halve(sandbox, monkeypatch):
    """An op that nothing has loaded yet, with an empty cache."""
    for name, value in sandbox.environment.items():
        monkeypatch.setenv(name, str(value))

    @opkiln.op(standard=[{"x": kl.float32}])
    def halve(x: kl.Tensor):
        return x / 2

    return halve


@pytest.fixture
def no_compiler(halve, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")


def test_a_builder_builds_and_loads(halve, sandbox):
    builder = opkiln.get_builder(halve)
    assert isinstance(builder, CPUOpBuilder)
    assert (builder.is_compatible(), builder.reason, sandbox.compiles()) == (True, None, 0)
    library = builder.build()
    assert library.read_bytes().startswith(b"\x7fELF")
    assert {name: (library.parent / name).read_text() for name in builder.render()} == builder.render()
    assert builder.load()(X).tolist() == [0, 0.5, 1, 1.5, 2]
    assert sandbox.compiles() == 1


def test_gcc_is_the_first_choice(halve, monkeypatch):
    monkeypatch.delenv("CC")
    assert CPUOpBuilder("swiglu")._backend.environment()["compiler"].startswith("gcc ")


def test_a_loaded_op_never_falls_back(halve, allow_fallback):
    with pytest.raises(opkiln.FallbackError, match="never falls back"):
        opkiln.get_builder(halve).load()(X.astype(np.float64))


def test_without_a_compiler_a_builder_renders_and_says_why_it_cannot_build(halve, no_compiler, allow_fallback, capsys):
    builder = opkiln.get_builder(halve)
    assert "okl_forward0" in "".join(builder.render().values())
    assert not builder.is_compatible(verbose=True)
    assert builder.reason in capsys.readouterr().err
    assert "gcc was not found; clang was not found" in builder.reason
    for attempt in (builder.build, builder.load):
        with pytest.raises(opkiln.BuildError) as raised:
            attempt()
        assert str(raised.value) == builder.reason


def test_without_a_compiler_a_call_warns_once_or_raises(halve, no_compiler, monkeypatch):
    with pytest.raises(opkiln.FallbackError, match=r"OPKILN_FALLBACK=0.*no working C compiler"):
        halve(X)
    monkeypatch.delenv("OPKILN_FALLBACK")
    with pytest.warns(opkiln.FallbackWarning, match="no working C compiler") as warnings:
        assert [halve(x).tolist() for x in (X[:2], X[:2], X[2:3])] == [[0, 0.5], [0, 0.5], [1]]
    assert len(warnings) == 1


def test_without_a_compiler_a_catalogue_import_still_works(sandbox):
    code = "from opkiln.ops import swiglu; print(swiglu(np.float32([30]), np.float32([2])))"
    output = sandbox.run(code, CC=None, PATH="", OPKILN_FALLBACK=None)
    assert "[60.]" in output
    assert output.count("FallbackWarning") == 1


@pytest.mark.parametrize("explicit", [True, False], ids=["CC", "PATH"])
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [("-include absent.h", "absent.h: No such file"), ("-labsent", "cannot find -labsent")],
    ids=["compile", "link"],
)
def test_a_compiler_that_only_answers_gives_one_cause_everywhere(
    halve, sandbox, monkeypatch, explicit, sabotage, cause
):
    sandbox.before_compiling(f'set -- "$@" {sabotage}', matching=" -o ")
    if not explicit:
        sandbox.compiler.rename(sandbox.folder / "gcc")
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(sandbox.folder))
    builder = opkiln.get_builder(halve)
    assert not builder.is_compatible()
    with pytest.raises(opkiln.OpkilnError, match=cause) as raised:
        builder.load()
    assert str(raised.value) == builder.reason


def test_a_compiler_that_broke_after_its_trial_is_reported_once_a_build_fails(halve, sandbox):
    builder = opkiln.get_builder(halve)
    assert builder.is_compatible()
    sandbox.before_compiling('set -- "$@" -include absent.h', matching=" -o ")
    with pytest.raises(opkiln.OpkilnError, match="absent"):
        builder.load()
    assert "absent.h: No such file" in builder.reason


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OPKILN_JIT", "maybe"),
        ("OPKILN_VERBOSE", "2"),
        ("OPKILN_CPU_TARGET", "avx3"),
        ("OPKILN_CACHE_DIR", __file__),
        ("OPKILN_CACHE_DIR", "~no-such-user/cache"),
        ("MAX_JOBS", "0"),
        ("MAX_JOBS", "many"),
        ("CC", "no-such-compiler"),
        ("CC", "gcc 'unclosed"),
        ("CC", "true"),
        ("CC", "gcc -ffast-math"),
        ("CC", "gcc -Ofast"),
    ],
    ids=lambda text: text.rpartition("/")[2],
)
def test_a_bad_build_setting_is_an_error_that_names_it(halve, monkeypatch, allow_fallback, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(opkiln.SettingError, match=f"^{name}=") as raised:
        halve(X)
    assert opkiln.get_builder(halve).reason == str(raised.value)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("OPKILN_BACKEND", "from opkiln.ops import swiglu"),
        ("DS_ACCELERATOR", "from opkiln.ops import swiglu"),
        ("OPKILN_FALLBACK", "twice(np.ones(3))"),
        ("OMP_NUM_THREADS", "use()"),
    ],
)
def test_any_other_bad_setting_is_an_error_that_names_it(sandbox, name, code):
    assert sandbox.error(code, **{name: "nonsense"}).startswith(f"SettingError: {name}='nonsense'")


def test_a_chip_that_lacks_the_op_gives_the_stand_in():
    builder = opkiln.get_builder("swiglu", backend="ascend", target="Ascend310P3")
    assert type(builder) is opkiln.NotImplementedBuilder
    assert not builder.is_compatible()
    for attempt in (builder.render, builder.build, builder.load):
        with pytest.raises(opkiln.OpNotImplementedError, match=r"swiglu .* npu backend: .* exists for: cpu"):
            attempt()
    assert {NotImplementedError, ValueError, opkiln.OpkilnError} < set(opkiln.OpNotImplementedError.__mro__)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [(["swigl"], "swiglu"), (["swiglu", "cdua"], "cuda"), (["swiglu", "cpu", "neo"], "neon")],
)
def test_a_misspelt_name_gets_a_suggestion(arguments, meant):
    with pytest.raises(opkiln.UnknownNameError, match=f"Did you mean '{meant}'"):
        opkiln.get_builder(*arguments)


def test_a_misspelt_import_gets_a_suggestion():
    with pytest.raises(ImportError, match="Did you mean 'rms_norm'"):
        from opkiln.ops import rms_nrom  # noqa: F401
    assert not hasattr(opkiln.ops, "rms_nrom")


PLUG_IN = """
    import opkiln
    from opkiln import lang as kl
    from opkiln.builders import CPUOpBuilder

    @opkiln.op(standard=[{"x": kl.float32}])
    def cube(x: kl.Tensor):
        return x**3

    class AcmeBuilder(CPUOpBuilder):
        backend = "acme"

        def lacks(self):
            return None if self.op is cube else "the chip only cubes"
"""


def test_a_third_party_backend_and_op_are_found_by_entry_point(sandbox):
    site = sandbox.folder / "site"
    (info := site / "acme-1.0.dist-info").mkdir(parents=True)
    (site / "acme.py").write_text(textwrap.dedent(PLUG_IN))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[opkiln.backends]\nacme = acme:AcmeBuilder\n[opkiln.ops]\ncube = acme:cube\nlost = acme:lost\n"
    )
    code = """
        from opkiln.ops import cube
        assert cube(np.float32([2])) == 8
        assert opkiln.get_builder("cube", "acme").build().exists()
        assert type(opkiln.get_builder("swiglu", "acme")) is opkiln.NotImplementedBuilder
        for arguments in [("swiglu", "acme"), ("cube", "npu", "310P1"), ("cueb",), ("cube", "acne"), ("lost",)]:
            try:
                opkiln.get_builder(*arguments).load()
            except opkiln.OpkilnError as error:
                print(type(error).__name__, error)
    """
    lacking, elsewhere, op, backend, lost = sandbox.run(code, PYTHONPATH=site).splitlines()[-5:]
    assert lacking.startswith(
        "OpNotImplementedError swiglu is not implemented for the acme backend: the chip only cubes. It exists for: cpu"
    )
    assert "It exists for: acme, cpu" in elsewhere
    assert op.startswith("UnknownNameError there is no op named 'cueb'. Did you mean 'cube'?")
    assert backend.startswith("UnknownNameError there is no backend named 'acne'. Did you mean 'acme'?")
    assert "the plug-in 'lost' (acme:lost) cannot be loaded" in lost
