import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from processes import Process, Sandbox

HERE = Path(__file__).parent


class Cluster(Sandbox):
    def launch(self, command, **environment):
        paths = os.pathsep.join(map(str, [HERE.parent, *environment.pop("paths", [])]))
        merged = os.environ | self.environment | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths} | environment
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        self._processes.append(Process(list(map(str, command)), variables, self.folder / f"job{len(self._processes)}"))
        return self._processes[-1]

    def torchrun(self, *arguments, ranks=2, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        place = ["--nnodes=1", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return self.launch([sys.executable, "-m", "torch.distributed.run", *place, *arguments], **environment)


@pytest.fixture
def cluster(tmp_path):
    assert shutil.which("gcc")
    made = Cluster(tmp_path)
    yield made
    made.close()
