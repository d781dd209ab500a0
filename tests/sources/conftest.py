import shlex
import shutil
import textwrap

import pytest

from processes import Sandbox


class Tree:
    """A folder of sources, and a gcc that logs its calls and can be hindered."""

    def __init__(self, folder, sandbox):
        self.folder, self.sandbox = folder, sandbox
        self._seen = 0

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, name, shell):
        path = self.write(name, f"#!/bin/sh\n{textwrap.dedent(shell)}\n")
        path.chmod(0o755)
        return path

    def logging(self, program):
        calls, real = shlex.quote(str(self.sandbox.folder / "calls")), shlex.quote(shutil.which(program))
        return self.script(f"../logging-{program}", f'echo "$*" >> {calls}\nexec {real} "$@"')

    def calls(self):
        """The compiler's calls since this was last asked."""
        lines = (self.sandbox.folder / "calls").read_text().splitlines()
        new, self._seen = lines[self._seen :], len(lines)
        return new

    def compiled(self):
        """The same, as the names of the files that were compiled."""
        return sorted(line.rpartition(" -o ")[0].rpartition("/")[2] for line in self.calls() if " -c " in line)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path)
    made = Tree(tmp_path / "project", sandbox)
    made.folder.mkdir()
    monkeypatch.chdir(made.folder)
    for name, value in sandbox.environment.items():
        monkeypatch.setenv(name, str(value))
    yield made
    sandbox.close()
