"""Chooses a toolkit and a host compiler for some targets, and makes their commands."""

from collections.abc import Iterator
from typing import NamedTuple

from opkiln import SettingError
from opkiln._build.trials import Unusable
from opkiln.backend import Toolchain

from .._gpu_compilers import Found, dotted, followed, numbers, suitable, users_flags
from .._gpus import torch_built_with
from . import driver, targets
from .hosts import Host, hosts
from .targets import Code
from .toolkits import PLACES, Toolkit, inspected

# nvcc may fuse nothing by itself, so a value that is computed twice is the same value.
_DEVICE_FLAGS = ("-std=c++17", "-fmad=false")
# The host's part only packs arguments, and compiles sooner at -O1.
_HOST_FLAGS = ("-O1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing")
# Each library keeps its runtime to itself, so torch's, of whatever release, never meets it.
# Local symbols are dropped (-x), as they name nvcc's temporary files, and so differ from build to build.
_LINK_FLAGS = ("-shared", "-Wl,--as-needed,--exclude-libs,ALL,-z,defs,-x")
_GET_HOST = "install one, or name it in CUDAHOSTCXX"


class _Choice(NamedTuple):
    toolkit: Toolkit
    codes: dict[Code, Code]  # what is made for each that is wanted
    merits: dict[str, bool]  # the weightiest first


def _weighed(toolkit: Toolkit, wanted: list[Code]) -> _Choice:
    release, from_driver = toolkit.version[:2], driver.cuda_version()
    if from_driver and release[0] > from_driver[0]:
        raise Unusable(
            f"is {toolkit}, too new for the driver, which runs CUDA {from_driver[0]}.x and earlier "
            f"(update the driver, or install a {from_driver[0]}.x toolkit)"
        )
    codes = {}
    for code in wanted:
        if (made := targets.stand_in(code, toolkit.architectures, toolkit.suffixes)) is None:
            raise Unusable(f"is {toolkit}, which cannot compile for {code}")
        codes[code] = made
    merits = {"knows every target": all(code == made for code, made in codes.items())}
    if built := torch_built_with("cuda"):
        merits[f"has the major version of torch's CUDA {built}"] = release[:1] == numbers(built)[:1]
    if from_driver:  # a driver runs a later minor release's binaries, but not its PTX
        merits[f"is no newer than the driver's CUDA {dotted(from_driver)}"] = release <= from_driver
    if built:
        merits["is the release that torch was built with"] = release == numbers(built)[:2]
    return _Choice(toolkit, codes, merits)


def _caveat(choice: _Choice) -> str:
    toolkit, from_driver = choice.toolkit, driver.cuda_version()
    sentences = []
    for code, made in choice.codes.items():
        if code != made:
            way = (
                "as PTX, which the driver compiles at first use" if made.ptx else "instead, which runs on the same GPUs"
            )
            sentences.append(f"{toolkit} does not know {code}, so it builds {made} {way}.")
    if from_driver and toolkit.version[:2] > from_driver and any(made.ptx for made in choice.codes.values()):
        sentences.append(f"This machine's driver, for CUDA {dotted(from_driver)}, cannot compile PTX from {toolkit}.")
    return " ".join(sentences)


def _toolchain(choice: _Choice, host: Host, why: str) -> Toolchain:
    toolkit = choice.toolkit
    made = sorted(set(choice.codes.values()))
    gencodes = [f"-gencode=arch={code._replace(ptx=True)},code={code}" for code in made]
    for_host = [f"-Xcompiler={flag}".replace(",", r"\,") for flag in (*host.flags, *_HOST_FLAGS)]
    search = [] if toolkit.runtime.suffix == ".a" else ["-Xlinker", f"-rpath={toolkit.runtime.parent}"]
    return Toolchain(
        f"{toolkit} with {host.family} {host.major}",
        [str(toolkit.command), "-ccbin", host.path, *_DEVICE_FLAGS, *for_host, *gencodes],
        # nvcc's own link would compile one more file, for device code that these libraries do not share.
        [host.path, *host.flags, *_LINK_FLAGS],
        [str(toolkit.runtime), *search, "-ldl", "-lrt", "-lpthread"],
        users_flags("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
        [host.path, *map(str, toolkit.parts)],
        why=why,
        caveat=_caveat(choice),
    )


def _with_each_host(choice: _Choice, others: list[_Choice]) -> Iterator[Toolchain | str]:
    toolkit = choice.toolkit
    why = "it " + "; it ".join([toolkit.found.origin, *(merit for merit, has in choice.merits.items() if has)])
    if others:
        why += ". Next in line: " + ", ".join(f"{other.toolkit} ({other.toolkit.command})" for other in others)
    refused: list[Host] = []
    any_accepted = False
    for host in hosts(toolkit.command.parent):
        if toolkit.host_range.accepts(host):
            any_accepted = True
            yield from (f"{each} is not a host compiler for {toolkit}" for each in refused)
            refused.clear()
            yield _toolchain(choice, host, why)
        else:
            refused.append(host)
    if any_accepted:
        return
    need = f"needs {toolkit.host_range} as its host compiler"
    if refused and refused[0].is_demanded and not others:
        raise SettingError(f"{toolkit} {need}, not {refused[0]}. Mend {refused[0].variable}, or unset it.")
    yield f"{toolkit} ({toolkit.command}) {need}, and this machine has only {', '.join(map(str, refused))}: {_GET_HOST}"


def toolchains(target: str) -> Iterator[Toolchain | str]:
    wanted = targets.codes(target)

    def inspect(found: Found) -> _Choice | str:
        # Without one nvcc says nothing of itself. That is no fault of a CUDA_HOME that names it.
        if not any(hosts(followed(found.path).parent)):
            return f"{found.path} needs g++ or clang++ as its host compiler: {_GET_HOST}"
        return _weighed(inspected(found), wanted)

    choices: dict[object, _Choice] = {}
    for choice in (yield from suitable(PLACES, inspect)):
        if isinstance(choice, str):
            yield choice
        else:
            choices.setdefault(choice.toolkit.folder, choice)
    ranked = sorted(choices.values(), key=lambda choice: [not has for has in choice.merits.values()])
    for number, choice in enumerate(ranked):
        yield from _with_each_host(choice, ranked[number + 1 :])
