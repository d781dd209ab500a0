"""`opkiln selftest` under a launcher: every rank checks its own kernels, and all check an allreduce."""

import contextlib
import json
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as distributed

from opkiln._backend.builder import NotImplementedBuilder, OpBuilder
from opkiln._build.plan import Recipe
from opkiln._cluster.ranks import Ranks
from opkiln._cluster.sharing import share
from opkiln._errors import BuildError, OpkilnError, in_words
from opkiln._selftest.report import FORMAT, Report
from opkiln._verify.cases import variants_of

_ALLREDUCE_ELEMENTS = 1 << 20
_MOST_SHOWN = 3  # wrong ranks, in full; the JSON has them all


class Finding(NamedTuple):
    """One rank's."""

    report: Report
    allreduce: str | None  # what is wrong with its part in it

    @property
    def passed(self) -> bool:
        return self.report.passed and not self.allreduce


class NodeReport(NamedTuple):
    ranks: Ranks
    findings: list[Finding]

    def to_json(self) -> str:
        ranks = [
            {"rank": rank, "host": host, "allreduce": each.allreduce, **json.loads(each.report.to_json())}
            | {"passed": each.passed}
            for rank, (host, each) in enumerate(zip(self.ranks.hosts, self.findings, strict=True))
        ]
        return json.dumps({"format": FORMAT, "passed": not self._wrong, "ranks": ranks}, indent=2)

    @property
    def _wrong(self) -> list[int]:
        return [rank for rank, each in enumerate(self.findings) if not each.passed]

    def __str__(self) -> str:
        if not self._wrong:
            return f"{self.findings[0].report}\nAll {len(self.findings)} ranks passed, and so did an allreduce."
        sections = []
        for rank in self._wrong[:_MOST_SHOWN]:
            report, allreduce = self.findings[rank]
            problems = [str(report)] * (not report.passed) + [f"In the allreduce, {allreduce}."] * bool(allreduce)
            sections += [f"{self.ranks.named([rank])}:", *(textwrap.indent(each, "  ") for each in problems)]
        return "\n".join([*sections, "", f"WRONG: {self.ranks.named(self._wrong)}, of {len(self.findings)}."])


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Verdicts travel by gloo, so that they arrive even when the devices' own collectives are broken."""
    distributed.init_process_group("gloo")
    yield Ranks()
    distributed.barrier()  # a launcher ends every rank once one exits, perhaps before the report is printed
    distributed.destroy_process_group()


def _recipes(builders: Sequence[OpBuilder], dtypes: Sequence[str], quick: bool) -> list[Recipe]:
    recipes = []
    for builder in builders:
        if not isinstance(builder, NotImplementedBuilder):
            for definition in builder.op._definitions:
                variants = variants_of(definition, dtypes, quick)
                recipes += [builder._backend.recipe(definition, variant) for variant in variants]
    return recipes


def _block(rank: int, length: int) -> Any:
    """Small whole numbers, so that their sums are exact in any order."""
    return np.random.default_rng(rank).integers(1, 256, length).astype(np.float32)


def _cannot_take_part(standings: Sequence[tuple[str | None, str]]) -> list[str | None] | None:
    """From each rank's error and backend. A node that has lost its devices detects the CPU."""
    backends = Counter(backend for _, backend in standings)
    usual = max(backends, key=lambda backend: (backend != "cpu", backends[backend]))
    faults = [
        error or (None if backend == usual else f"it could not take part, as its backend is {backend}, not {usual}")
        for error, backend in standings
    ]
    return faults if any(faults) else None


def _allreduce_faults(ranks: Ranks, builder: OpBuilder, device: str) -> list[str | None]:
    """Block r is zero on all but rank r, and all fill the last block. So a wrong sum shows whose fault it is."""
    count = len(ranks.hosts)
    length = _ALLREDUCE_ELEMENTS // (count + 1)
    expected = np.stack([_block(rank, length) for rank in range(count)])
    expected = np.concatenate([expected, expected.sum(0, keepdims=True)])
    sent = np.zeros_like(expected)
    sent[ranks.own] = sent[count] = expected[ranks.own]
    error, wrong = None, set()
    try:
        tensor = torch.from_numpy(sent).to(device)
    except Exception as problem:
        error = f"it could not take part, as its device failed: {in_words(problem)}"
    if absent := _cannot_take_part(ranks.gather((error, builder.backend))):
        return absent  # the others would wait for them
    try:
        group = None if device == "cpu" else distributed.new_group(backend=builder.collective_library)
        distributed.all_reduce(tensor, group=group)
        wrong = set(np.flatnonzero((tensor.cpu().numpy() != expected).any(1)).tolist())
    except Exception as problem:
        error = f"it failed: {in_words(problem)}"
    errors, seen = zip(*ranks.gather((error, wrong)), strict=True)
    everywhere = set.intersection(*seen)
    senders = everywhere - {count}

    def fault(rank: int) -> str | None:
        if errors[rank] or seen[rank] - everywhere:
            return errors[rank] or "it received values that the other ranks did not"
        if everywhere and len(senders) in (0, count):
            return "every rank received wrong sums, so the fault cannot be placed"
        return "the values that it sent arrived wrong" if rank in senders else None

    return [fault(rank) for rank in range(count)]


def _own_device(builder: OpBuilder, local_rank: int) -> str:
    if builder.device_type == "cpu":
        return "cpu"
    module, count = builder.import_framework(), builder.device_count()
    if not count:
        raise OpkilnError(f"this machine has no {builder.backend} device.")
    module.set_device(local_rank % count)
    return f"{builder.device_type}:{local_rank % count}"


def run(
    ranks: Ranks,
    local_rank: int,
    find_builders: Callable[[], list[OpBuilder]],
    dtypes: Sequence[str],
    quick: bool,
    selftest: Callable[[], Report],
) -> NodeReport:
    builders = ranks.all_succeed(find_builders)
    lead = next((each for each in builders if not isinstance(each, NotImplementedBuilder)), builders[0])
    device = ranks.all_succeed(lambda: _own_device(lead, local_rank))
    with contextlib.suppress(BuildError):  # each rank then tries for itself, and its report says what is wrong
        share(ranks, ranks.all_succeed(lambda: _recipes(builders, dtypes, quick)))
    reports = ranks.gather(ranks.all_succeed(selftest))
    return NodeReport(ranks, list(map(Finding, reports, _allreduce_faults(ranks, lead, device))))
