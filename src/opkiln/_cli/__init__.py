"""The `opkiln` command."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from opkiln._cli.options import parser
from opkiln._errors import OpkilnError


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    code = None
    try:
        code = import_module(f"opkiln._cli.{options.command}").run(options)
        sys.stdout.flush()
    except OpkilnError as error:
        print(f"opkiln: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `opkiln show rms_norm | head`
        sys.stdout = None
    return code or 0
