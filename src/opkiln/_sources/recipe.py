"""A project's identity for one backend and target, and the way to its plan."""

from collections.abc import Mapping
from typing import Any

from opkiln import _settings
from opkiln._backend.base import Backend
from opkiln._build.plan import BuildPlan, Recipe, Wanted, key_of
from opkiln._errors import BuildError
from opkiln._sources import flags, torch_build
from opkiln._sources.headers import Places, digest_of_many
from opkiln._sources.project import Project
from opkiln._sources.tools import Tools
from opkiln._sources.units import Attempt, History, own_folders

_VERSION = 1  # of the defaults and of a manifest's record of headers


def recipe_for(project: Project, backend: Backend, history: History | None = None) -> Recipe:
    tools = Tools(project, backend)
    own = own_folders(project.sources, project.host_flags + project.device_flags)
    variant = tools.torch.description if tools.torch else "any torch and Python"
    content = key_of(
        _VERSION,
        project.kind,
        [(each.name, each.text, each.folder is None) for each in project.sources + project.headers],
        [flags.without_paths(each) for each in (project.host_flags, project.device_flags, project.link_flags)],
        tools.native,
    )

    def places() -> Places:
        return Places(own, {label: path for each in tools.compilers for label, path in each.system_dirs.items()})

    def build_key() -> str:
        if project.kind == "module":
            torch_build.check_python_headers(project.name)
        linked = flags.linked_files(project.link_flags)
        held_paths = flags.search_paths(project.link_flags)
        if tools.torch and project.kind == "program":
            held_paths.append(str(tools.torch.folder))
        return key_of(tools.identities, linked and digest_of_many(linked), held_paths)

    def linked_digests() -> dict[str, str | None]:
        return {file.name: digest_of_many([file]) for file in flags.linked_files(project.link_flags)}

    def is_current(exports: Mapping[str, Any], has_compiler: bool) -> bool:
        try:
            # The build key covers these, but nothing asks for it where a wheel serves or there is no compiler.
            if any(exports["linked"].get(name, digest) != digest for name, digest in linked_digests().items()):
                return False
            return (places() if has_compiler else Places(own, None)).is_current(exports["headers"])
        except (KeyError, TypeError, ValueError):
            return False

    def plan() -> BuildPlan:
        if backend.name == "rocm" and tools.torch and any(each.suffix == ".cu" for each in project.sources):
            raise BuildError(
                f"{project.name} has CUDA sources, and opkiln does not translate them for ROCm. "
                "Run torch.utils.hipify or hipify-perl on them, and name the .hip files."
            )
        attempt = Attempt(project, tools, places(), history or History())
        made = attempt.plan()
        if tools.caveat:
            _settings.announce(tools.caveat)
        if tools.torch:
            _settings.announce(f"building {project.name}: compiling {attempt.summary}")
        made.exports["linked"] = linked_digests()  # in place, as the build adds the headers to it
        return made

    return Recipe(
        project.name,
        backend.name,
        backend.target,
        key_of(project.name, content, variant, backend.name, backend.target),
        build_key,
        plan,
        wanted=Wanted(project.name, [(content, variant)], backend.rank),
        is_current=is_current,
        lesser=lambda: (recipe_for(project, older) for older in backend.lesser()),
    )
