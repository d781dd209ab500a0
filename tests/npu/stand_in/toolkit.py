"""Lays out stand-in CANN trees. As a script, it builds one that the installed torch_npu can run on."""

import hashlib
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
HOST = f"{platform.machine()}-linux"
_EMULATORS = HERE.parents[2] / "templates/emulators"
_LINKED_BY_TORCH_NPU = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
# torch_npu looks these up as it runs. Nothing here is asynchronous, so they have nothing to do.
_LOOKED_UP = (
    "aclrtSynchronizeDevice",
    "aclrtSynchronizeStreamWithTimeout",
    "aclrtDestroyStreamForce",
    "aclrtSetOpWaitTimeout",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetDeviceSatMode",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
    "aclmdlRIDestroy",
    "aclrtCtxSetSysParamOpt",
)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def install_bisheng(root, driver="current", folder=f"{HOST}/ccec_compiler/bin"):
    command = shlex.join([sys.executable, "-IS", str(HERE / "bisheng.py"), str(root), driver])
    program = write(root / folder / "bisheng", f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def install_version(root, version):
    write(root / HOST / "ascend_toolkit_install.info", f"package_name=Ascend-cann-toolkit\nversion={version}\n")


def sharing(built, root, version, driver="current"):
    """Another toolkit, with the headers and libraries of one that is built."""
    install_bisheng(root, driver)
    install_version(root, version)
    for name in ("include", "lib64", "compiler", "runtime", "opp"):
        (root / name).symlink_to(built / name)
    return root


def _imported_names():
    package = Path(find_spec("torch_npu").origin).parent
    libraries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    return sorted(set(re.findall(r" U ((?:acl|Hccl|Msprof|rt)[A-Za-z]\w*)$", symbols, re.M)))


def _build(root, names):
    framework, lib = root / "compiler/tikcpp/tikcfw", root / "lib64"
    emulator = framework / "emulator"
    for folder in (emulator, lib, root / "runtime", root / "opp", root / "include/acl"):
        folder.mkdir(parents=True)
    for file in [*_EMULATORS.glob("common/*.*"), *_EMULATORS.glob("ascend/*.*")]:
        shutil.copy(file, emulator)
    shutil.copy(HERE / "kernel_operator.h", framework)
    shutil.copy(HERE / "acl.h", root / "include/acl")

    def compile_with(*words):
        subprocess.run(["g++", "-std=c++17", "-O2", "-fPIC", f"-I{emulator}", *words], cwd=lib, check=True)

    def link(name, *inputs):
        compile_with("-shared", f"-olib{name}.so", f"-Wl,-soname,lib{name}.so,--no-as-needed", "-L.", *inputs)

    sources = sorted(emulator.glob("*.cpp"))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: compile_with("-c", source), sources))
    link("runtime", *(f"{source.stem}.o" for source in sources))
    idle = "".join(f'extern "C" __attribute__((weak)) long {name}() {{ return 0; }}\n' for name in names)
    link("ascendcl", HERE / "runtime.cpp", write(root / "idle.cpp", idle), "-lruntime", "-pthread")
    for name in _LINKED_BY_TORCH_NPU:
        link(name, "-lascendcl")
    install_bisheng(root)
    install_version(root, "9.1.0")
    place = shlex.quote(str(root))
    write(
        root / "set_env.sh",
        f"export STAND_IN_CANN={place} ASCEND_HOME_PATH={place} ASCEND_OPP_PATH={place}/opp\n"
        f'export LD_LIBRARY_PATH={place}/lib64"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n',
    )


def build(root):
    """Does nothing if it has been built from the same sources."""
    names = [*_imported_names(), *_LOOKED_UP]
    files = [*HERE.glob("*.*"), *_EMULATORS.glob("common/*.*"), *_EMULATORS.glob("ascend/*.*")]
    digest = hashlib.sha256(repr((root, names, [file.read_bytes() for file in sorted(files)])).encode()).hexdigest()
    if not (root / digest).exists():
        shutil.rmtree(root, ignore_errors=True)
        _build(root, names)
        (root / digest).touch()


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
