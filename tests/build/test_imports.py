"""What importing does, and what it must not do."""

import re
import subprocess
import sysconfig

import opkiln

WATCH_EFFECTS = """
    import os, sys
    effects = []
    def watch(event, args):
        starts = ("subprocess.", "os.fork", "os.posix_spawn", "os.exec", "os.system", "fcntl.flock")
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) or event == "os.mkdir"
        if event.startswith(starts) or writes:
            effects.append((event, args))
    sys.dont_write_bytecode = True
    sys.addaudithook(watch)
"""


def test_a_warm_import_starts_no_process_takes_no_lock_and_writes_nothing(sandbox):
    code = """
        from opkiln.ops import swiglu
        swiglu(np.ones(3, np.float32), np.ones(3, np.float32))
        slow_imports = {"filelock", "jinja2", "subprocess"} & set(sys.modules)
        print([event for event, _ in effects], list(slow_imports))
    """
    cold = sandbox.run(code, WATCH_EFFECTS)
    assert all(word in cold for word in ("subprocess.Popen", "fcntl.flock", "jinja2"))
    assert sandbox.run(code, WATCH_EFFECTS) == "[] []\n"


def test_importing_the_package_and_the_catalogue_has_no_effect(sandbox):
    code = """
        import opkiln.ops, opkiln.builders
        assert "rms_norm" in dir(opkiln.ops)
        assert not effects, effects
        assert "torch" not in sys.modules
    """
    assert sandbox.run(code, WATCH_EFFECTS, PATH="", CC=None) == ""
    assert not sandbox.cache.exists()


def test_loading_touches_no_device_and_keeps_the_environment_and_float_mode(sandbox):
    before = """
        import os, torch
        def refuse(*_):
            os._exit(3)
        for module in (torch.cuda, torch.xpu):
            module.is_available = module.device_count = module.current_device = module.init = refuse
        environment = dict(os.environ)
    """
    code = """
        from opkiln.ops import swiglu
        swiglu(torch.ones(3), torch.ones(3))
        assert os.environ == environment
        tiny, one = float("5e-324"), float("1")
        assert (tiny * one).hex() == "0x0.0000000000001p-1022"
        assert one + 2.0**-54 == one == one - 2.0**-55
    """
    assert "built swiglu" in sandbox.run(code, before, PATH="")


def test_standard_variants_never_compile_after_the_import(sandbox):
    code = """
        import torch
        from opkiln.ops import adam_step, rms_norm
        os.environ["OPKILN_JIT"] = "0"
        calls = open("calls").read()
        for data in (torch.float32, torch.float16, torch.bfloat16):
            for weights in (data, torch.float32):
                x, weight = torch.randn(300, 400, dtype=data), torch.ones(400, dtype=weights)
                adam_step(x, x.clone(), *(torch.zeros_like(x, dtype=weights) for _ in range(2)), 1)
                rms_norm(x.requires_grad_(), weight.requires_grad_()).sum().backward()
        for data in (np.float32, np.float16):
            rms_norm(np.ones((300, 400), data), np.ones(400, np.float32))
        assert open("calls").read() == calls
    """
    sandbox.run(code)
    assert sandbox.compiles() == 2


def test_it_works_without_torch(sandbox):
    code = """
        from opkiln.ops import swiglu
        assert swiglu(np.full(70000, 30, np.float32), np.float32([2])).tolist() == [60] * 70000
    """
    assert "built swiglu" in sandbox.run(code, "import sys; sys.modules['torch'] = None")


def test_it_needs_neither_an_activated_environment_nor_python_headers(sandbox):
    headers = sandbox.folder / "headers"
    sandbox.before_compiling(f"set -- \"$@\" -MD -MF '{headers}'")
    sandbox.run(PATH="", VIRTUAL_ENV=None)
    included = headers.read_text()
    assert "simd.h" in included
    assert "Python.h" not in included
    assert sysconfig.get_path("include") not in included
    assert sysconfig.get_path("purelib") not in included


def test_libraries_link_neither_openmp_nor_pthreads_nor_the_cpp_library():
    command = ["readelf", "--dynamic", "--dyn-syms", "--wide", opkiln.get_builder("swiglu").build()]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "okl_forward0" in listing
    assert set(re.findall(r"Shared library: \[(.+?)\.so", listing)) <= {"libc", "libm"}
    assert not re.search("pthread|omp_|GOMP|GLIBCXX|UND _?Py", listing)
