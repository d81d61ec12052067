"""Starting this package's helper programs from a process whose `sys.path` and signals belong to the user."""

import os
import signal
import sys
from pathlib import Path

_IMPORT_ROOT = str(Path(__file__).parents[2])
_CALL_MAIN = "import sys; sys.path.append(sys.argv.pop(1)); from makespan.profilers.{} import main; main()"


def helper_command(module: str, *arguments: str, python: str = sys.executable) -> list[str]:
    """Runs the module's `main`. With -P, a file in the current folder cannot shadow a library."""
    return [python, "-P", "-c", _CALL_MAIN.format(module), _IMPORT_ROOT, *arguments]


def settle_in() -> None:
    """Shed what a helper inherited: engines block signals, and a mask passes on to py-spy."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir("/")
