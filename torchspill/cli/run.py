"""``torchspill run``. It becomes the program, so arguments, signals and status need no passing on."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from torchspill.errors import OptionError
from torchspill.memory import Manager

SETTINGS = "TORCHSPILL_RUN"


def run(
    words: list[str], options: dict[str, Any], report: bool, timeline: Path | None, in_place: bool | None
) -> NoReturn:
    """``words`` are what would follow ``python``, or a command."""
    if words in ([], ["-m"]):
        raise OptionError("Give a script, a command such as torchrun, or -m and a module.")
    if timeline is not None and (timeline.is_dir() or not timeline.absolute().parent.is_dir()):
        raise OptionError(f"--timeline takes a file in a folder that exists, not {timeline}.")
    Manager(**options).close()  # A mistake shows now, and not once the program has got as far as its model.
    settings = {"options": options, "report": report, "timeline": timeline, "in_place": in_place}
    paths = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        SETTINGS: json.dumps(settings, default=os.path.abspath),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    command = _command_for(words)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python's doing, which another program would inherit.
        signal.signal(ignored, signal.SIG_DFL)
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(command[0], command, environment)


def _command_for(words: list[str]) -> list[str]:
    first = words[0]
    if first != "-m" and not first.endswith(".py") and (os.sep in first or not os.path.isfile(first)):
        # This environment's own commands come first, whether or not it has been activated.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        if (found := shutil.which(first, path=path)) is not None:
            return [found, *words[1:]]
    return [sys.executable, *words]
