"""Keeps TensorFlow's start-up messages out of the command's output.

Python imports the package, and so TensorFlow, before any code of the command runs. The package
therefore imports this module first. It does nothing in a program that uses the library.
"""

import os
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # What `python -m` puts there while it looks for the module.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tf_lossscale"
    return os.path.basename(program) == "tf-lossscale"


if _is_the_command():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
