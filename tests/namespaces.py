"""Words to put before a command, so that it runs as another user or with a mount of its own."""

import shlex
import shutil
import subprocess

import pytest


def unshared(*options):
    command = [shutil.which("unshare") or "unshare", "--user", *options]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no user namespaces")
    return command


def mounting(*words):
    return [*unshared("--map-root-user", "--mount"), "sh", "-c", f'mount {shlex.join(map(str, words))} && "$@"', "sh"]


def without_programs(folder):
    return mounting("--bind", "-o", "noexec", folder, folder)
