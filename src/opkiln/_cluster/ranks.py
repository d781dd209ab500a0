"""A process group, for exchanging small Python values."""

import socket
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from opkiln._errors import BuildError, OpkilnError, in_words

_T = TypeVar("_T")
_MOST_NAMED = 8


class Ranks:
    """Ranks are numbered within the group. With no process group there is just this one."""

    def __init__(self, group: Any = None) -> None:
        import torch.distributed as distributed

        self._distributed, self._group = distributed, group
        self._is_alone = not (distributed.is_available() and distributed.is_initialized())
        self.own = 0 if self._is_alone else distributed.get_rank(group)
        if self.own < 0:
            raise OpkilnError("this process is not in the group that it named. Only the group's ranks may call.")
        self.hosts: list[str] = self.gather(socket.gethostname())

    def gather(self, value: Any) -> list[Any]:
        if self._is_alone:
            return [value]
        values = [None] * self._distributed.get_world_size(self._group)
        self._distributed.all_gather_object(values, value, self._group)
        return values

    def _in_the_job(self, rank: int) -> int:
        return rank if self._group is None else int(self._distributed.get_global_rank(self._group, rank))

    def broadcast(self, value: Any, sender: int) -> Any:
        box = [value]
        if not self._is_alone:
            self._distributed.broadcast_object_list(box, self._in_the_job(sender), self._group)
        return box[0]

    def named(self, ranks: Iterable[int]) -> str:
        names = [f"{self._in_the_job(rank)} ({self.hosts[rank]})" for rank in ranks]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f"rank{'s' * (len(names) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"

    def all_succeed(self, work: Callable[[], _T]) -> _T:
        """Each rank does its own work. If any fails, all raise the first one's failure."""
        cause = None
        try:
            result = work()
        except Exception as error:
            cause = error
        problems = self.gather(cause and in_words(cause))
        if first := next(filter(None, problems), None):
            ranks = [rank for rank, problem in enumerate(problems) if problem == first]
            raise BuildError(f"on {self.named(ranks)}: {first}") from cause
        return result
