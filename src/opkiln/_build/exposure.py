"""Whether another user could change what a path leads to."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_MOST_LINKS = 40


@cache
def _is_private_group(gid: int, uid: int) -> bool:
    """Many systems give each user a group of the same name, and then set the umask to 002."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(uid), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _has_access_list(path: str) -> bool:
    """With one, the group's bits stand for everyone whom it names."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):
        return False


def _of_one(path: str, status: os.stat_result, may_be_sticky: bool) -> str | None:
    # In a user namespace, root's files show another number.
    if status.st_uid not in (os.geteuid(), 0) and status.st_uid != os.lstat("/").st_uid:
        return f"{path} belongs to user {status.st_uid}"
    if stat.S_ISLNK(status.st_mode) or (may_be_sticky and status.st_mode & stat.S_ISVTX):
        return None
    if status.st_mode & stat.S_IWOTH:
        return f"any user may write to {path}"
    if status.st_mode & stat.S_IWGRP and (
        not _is_private_group(status.st_gid, status.st_uid) or _has_access_list(path)
    ):
        return f"other users of group {status.st_gid} may write to {path}"
    return None


def below(folder: str | Path, names: Iterable[str]) -> str | None:
    """How another user could interfere on the way down from a folder that is safe, as far as that way exists.

    Links are followed. A sticky folder such as /tmp may lie on the way, but not at its end.
    """
    place, ahead, links = str(folder), list(names), 0
    while ahead and links < _MOST_LINKS:
        path = os.path.join(place, ahead.pop(0))  # noqa: PTH118
        try:
            status = os.lstat(path)
            target = Path(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else None  # noqa: PTH115
        except OSError:
            return None
        if problem := _of_one(path, status, may_be_sticky=bool(ahead)):
            return problem
        if target:
            ahead, links = [*target.parts, *ahead], links + 1
        else:
            place = path
    return None


def of(path: Path) -> str | None:
    return below("/", path.parts)
