"""Keeps TensorFlow's start-up messages out of the command's output.

Python imports the package, and so TensorFlow, before any code of the command runs. The package
therefore imports this module first. It does nothing in a program that uses the library.
"""

import faulthandler
import os
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # What `python -m` puts there while it looks for the module.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tf_lossscale"
    return os.path.basename(program) == "tf-lossscale"


def _silence_native_code() -> None:
    """Leaves standard error to Python. Some of TensorFlow's C++ heeds no log level."""
    sys.stderr = open(  # noqa: SIM115 (it stays open for the life of the process)
        os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace"
    )
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    # A crash in native code still has to show.
    faulthandler.enable(sys.stderr)


if _is_the_command() and os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0" and sys.stderr:
    _silence_native_code()
