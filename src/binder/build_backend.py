"""opkiln's own build backend: setuptools, which also asks for zig where the binder has no other compiler."""

import build_binder
from setuptools.build_meta import *  # noqa: F403


def _compiler_requirement(machine: str) -> list[str]:
    compiler, _ = build_binder.system_compiler(machine)
    return [] if compiler else ["ziglang>=0.13"]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return _compiler_requirement(build_binder.wanted_machine())


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:
    return _compiler_requirement(build_binder.HOST)
