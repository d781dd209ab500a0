"""Reads the make rule in which a compiler lists the files that it has read."""

import os
import re
from pathlib import Path

# An odd run of backslashes makes the blank after it part of the name. clang leaves a tab as it is.
_NAME = re.compile(r"(?:(?:\\\\)*\\ |\\+|[^ \\])+")
_ESCAPE = re.compile(r"(\\*)\1\\([ \t])|[\\](#)|\$(\$)")


def _unescaped(word: str) -> str:
    name = _ESCAPE.sub(lambda found: "".join(filter(None, found.groups())), word)
    # Only some releases of gcc escape a colon.
    return name.replace("\\:", ":") if "\\:" in name and not os.access(name, os.F_OK) else name


def reported(depfile: Path, folder: Path) -> list[str]:
    """The files in the rule, but for those in the build folder."""
    rule = os.fsdecode(depfile.read_bytes()).replace(" \\\n", " ").partition("\n")[0]
    files = map(_unescaped, _NAME.findall(rule.partition(":")[2]))
    # With a base_dir, ccache makes paths relative to the build folder.
    full = (os.path.normpath(folder / file) if file.startswith("../") else file for file in files)
    return [file for file in full if file.startswith("/") and not file.startswith(f"{folder}/")]
