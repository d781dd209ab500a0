"""`opkiln selftest` under torchrun and DLRover."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.clusters

HERE = Path(__file__).parent
DLROVER = Path(sys.prefix, "dlrover")
SMALL = ["softmax", "--backend", "cpu", "--quick", "--dtype", "float32"]


def test_healthy_ranks_pass_and_leave_a_warm_cache(cluster):
    output = cluster.torchrun("-m", "opkiln", "selftest", *SMALL, "--json").finish()
    report = json.loads(output[output.index("{") : output.rindex("}") + 1])
    assert report["passed"] and [each["rank"] for each in report["ranks"]] == [0, 1]
    assert all(each["ops"][0]["cases"] and each["allreduce"] is None for each in report["ranks"])
    assert cluster.compiles() == 1


def test_wrong_ranks_are_named(cluster):
    output = cluster.torchrun(HERE / "faulty_selftest.py", *SMALL, ranks=4).finish(1)
    assert re.search(r"WRONG: ranks 1 \(\S+\), 2 \(\S+\), 3 \(\S+\), of 4\.", output)
    first, second, third = re.split(r"^rank \d \(\S+\):$", output, flags=re.MULTILINE)[1:]
    assert "differs from the float64 reference" in first and "allreduce" not in first
    assert second.strip() == "In the allreduce, the values that it sent arrived wrong."
    assert "it received values that the other ranks did not" in third


def test_a_rank_that_cannot_join_the_allreduce_keeps_none_waiting(cluster):
    script = cluster.folder / "dead_device.py"
    script.write_text(
        "import os, sys, torch\nfrom opkiln._cli import main\n"
        "if os.environ['RANK'] == '1':\n    to = torch.Tensor.to\n"
        "    torch.Tensor.to = lambda x, *args, **options: 1 / 0 if x.dim() == 2 else to(x, *args, **options)\n"
        "sys.exit(main(['selftest', *sys.argv[1:]]))\n"
    )
    output = cluster.torchrun(script, *SMALL).finish(1)
    assert re.search(r"its device failed: ZeroDivisionError.*WRONG: rank 1 \(\S+\), of 2", output, re.DOTALL)


def on_loopback(cluster, script, **environment):
    """DLRover's master listens on every interface, so the job gets a network with only loopback."""
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    command = ["unshare", "-rn", "bash", "-c", f"ip link set lo up\n{script}"]
    return cluster.launch(command, paths=[DLROVER], **environment)


def dlrover_run(cluster, *arguments):
    python = shlex.quote(sys.executable)
    job = shlex.join(map(str, arguments))
    script = f"""
        {python} -m dlrover.python.master.main --platform local --port 23456 --node_num 1 --job_name test &
        until ss -ltn | grep -q 23456; do kill -0 $! || exit 9; sleep 0.2; done
        DLROVER_MASTER_ADDR=127.0.0.1:23456 {python} {shlex.quote(str(DLROVER))}/bin/dlrover-run \\
            --nnodes 1 --nproc-per-node 2 --local-addr 127.0.0.1 {job}
    """
    return on_loopback(cluster, script)


def test_the_guides_dlrover_commands_on_two_nodes(cluster):
    guide = (HERE.parents[1] / "docs/clusters.md").read_text()
    block = re.search(r"pip install 'dlrover.*?\n(.*?)```", guide, re.DOTALL)[1]
    block = block.replace("node 8", "node 1").replace(" 8", " 2").replace("--quick", shlex.join(SMALL))
    master, node = (line for line in block.splitlines() if not line.startswith("#"))
    script = f"""
        {master} &
        until ss -ltn | grep -q 23456; do kill -0 $! || exit 9; sleep 0.2; done
        (RANK=1; {node}) &
        (RANK=0; {node}) && wait $!
    """
    path = os.pathsep.join(map(str, [Path(sys.executable).parent, DLROVER / "bin", os.environ["PATH"]]))
    output = on_loopback(cluster, script, PATH=path, MASTER_HOST="127.0.0.1").finish()
    assert "2 ranks" in output and "WRONG" not in output


def test_the_node_check_under_dlrover(cluster):
    output = dlrover_run(cluster, "--max-restarts=0", HERE / "faulty_selftest.py", *SMALL).finish(1)
    assert re.search(r"WRONG: rank 1 \(\S+\), of 2\.", output)


def test_dlrover_restarts_a_worker_that_is_killed_in_mid_build(cluster):
    killed = shlex.quote(str(cluster.folder / "killed"))
    cluster.before_compiling(f'if mkdir {killed} 2>/dev/null; then kill -9 "$WORKER"; sleep 5; exit 1; fi')
    dlrover_run(cluster, "--max-restarts=2", HERE / "restarted_worker.py", cluster.folder).finish()
    assert (cluster.folder / "killed").exists()
    assert [(cluster.folder / f"trained{rank}").read_text() for rank in (0, 1)] == ["1", "1"]
