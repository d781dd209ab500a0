"""What a selftest found, as a table or as JSON."""

import json
import math
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from opkiln._version import VERSION

FORMAT = 1
_MOST_SHOWN = 6  # failures of one op; the JSON has them all


@dataclass
class Failure:
    variant: str
    case: str
    arguments: str
    problem: str
    rerun: str

    def __str__(self) -> str:
        lines = {"variant": self.variant, "arguments": self.arguments, "problem": self.problem, "rerun": self.rerun}
        return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)


@dataclass
class OpReport:
    op: str
    result: Literal["passed", "failed", "inconclusive", "not built", "not implemented"] = "passed"
    cases: int = 0  # those that compared something or failed
    blank: int = 0  # those with no valid data, or with no finite result to compare
    hand_written: int = 0  # those of `cases` that ran the user's own kernel
    worst: float = 0.0  # the largest error, as a fraction of its tolerance
    reason: str | None = None  # for a result that no single case explains
    failures: list[Failure] = field(default_factory=list)


@dataclass
class Report:
    backend: str
    emulated: bool
    target: str | None = None
    evidence: str | None = None
    problem: str | None = None  # why nothing could run
    ops: list[OpReport] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        results = {each.result for each in self.ops} - {"not implemented"}
        return results == {"passed"} and not self.problem

    def to_json(self) -> str:
        fields = asdict(self)
        for each in fields["ops"]:
            each["worst"] = each["worst"] if math.isfinite(each["worst"]) else None  # JSON has no infinity
        return json.dumps({"format": FORMAT, "opkiln": VERSION, "passed": self.passed, **fields}, indent=2)

    def __str__(self) -> str:
        from tabulate import tabulate

        header = {
            "backend": self.backend,
            "target": self.target,
            "emulated": "yes: the kernels run on this machine's CPU, not on a device" if self.emulated else "no",
            "evidence": self.evidence,
        }
        sections = [tabulate([line for line in header.items() if line[1]], tablefmt="plain", disable_numparse=True)]
        if self.ops:
            rows = [[o.op, o.cases, f"{o.worst:.2g}" if o.cases else "", o.result] for o in self.ops]
            titles, sides = ["op", "cases", "worst error / tolerance", "result"], ["left", "right", "right", "left"]
            sections.append(tabulate(rows, titles, disable_numparse=True, colalign=sides))
        return "\n\n".join([*sections, *self._details(), self._summary()])

    def _details(self) -> list[str]:
        sharing: dict[str, list[str]] = {}
        details = []
        for each in self.ops:
            if each.reason:
                sharing.setdefault(each.reason, []).append(each.op)
            for failure in each.failures[:_MOST_SHOWN]:
                details.append(f"FAILED {each.op}, {failure.case}\n{textwrap.indent(str(failure), '  ')}")
            if rest := each.failures[_MOST_SHOWN:]:
                names = ", ".join(dict.fromkeys(failure.case for failure in rest))
                details.append(f"{each.op} has {len(rest)} more failures, which --json describes: {names}")
        return [f"{', '.join(ops)}: {reason}" for reason, ops in sharing.items()] + details

    def _summary(self) -> str:
        if self.problem:
            return f"Nothing could run: {self.problem}"
        counts = Counter(each.result for each in self.ops)
        tally = ", ".join(f"{count} {result}" for result, count in counts.items())
        return f"{tally}." if set(counts) - {"not implemented", "not built"} else f"Nothing could run: {tally}."
