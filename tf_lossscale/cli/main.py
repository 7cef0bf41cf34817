"""The command line: each command's flags, and errors as one line."""

import dataclasses
import importlib
import itertools
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from absl import flags

import tf_lossscale
from tf_lossscale.gradients.library import LibraryError
from tf_lossscale.replay.simulate import WORKLOADS
from tf_lossscale.rules import checks

_PROGRAM = "tf-lossscale"
_BAD_INPUT = 2
_USERS_ERRORS = (
    flags.Error,
    ImportError,
    LibraryError,
    OSError,
    TypeError,
    ValueError,
    tf.errors.OpError,
)
_LONGEST_MESSAGE = 2000
_DEFAULT_PLOT = "replay.png"


@dataclasses.dataclass(frozen=True)
class _Command:
    """A module of `tf_lossscale.cli`, whose `run` takes the operands and then the flags."""

    summary: str
    operands: tuple[str, ...] = ()
    define_flags: Callable[[flags.FlagValues], None] = lambda _: None


def _demo_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "steps",
        500,
        "Training steps; a quarter of them with the texture loss.",
        1,
        flag_values=values,
    )
    flags.DEFINE_integer("seed", 0, "Seed of the first weights.", 0, 2**31 - 1, flag_values=values)
    flags.DEFINE_string("output", "demo.png", "Where to save the picture.", flag_values=values)


def _replay_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "rules",
        "backoff,adaptive",
        "Names of rules or presets, config files or static scales, with commas between; or all.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "dialect", None, "Whose keys the config files have, if they do not say.", flag_values=values
    )
    flags.DEFINE_string(
        "plot",
        None,
        f"Draws the scales into this .png, .svg or .pdf file; alone, into {_DEFAULT_PLOT}.",
        flag_values=values,
    )
    flags.DEFINE_boolean(
        "simulate", False, "Draws workloads instead of reading a trace.", flag_values=values
    )
    flags.DEFINE_list("workloads", list(WORKLOADS), "What to simulate.", flag_values=values)
    flags.DEFINE_integer("steps", 10_000, "Steps to simulate.", 1, 10**7, flag_values=values)
    flags.DEFINE_integer("seed", 0, "Seed of the simulation.", 0, 2**31 - 1, flag_values=values)


def _rewrite_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "rule", None, "A rule's or preset's name, a config file or a scale.", flag_values=values
    )
    flags.DEFINE_string("train_op", None, "The name of the op that trains.", flag_values=values)
    flags.DEFINE_string("loss", None, "The name of the loss tensor.", flag_values=values)
    flags.DEFINE_boolean(
        "autocast", False, "Runs matrix products and convolutions in float16.", flag_values=values
    )


_COMMANDS = {
    "demo": _Command(
        "Show two ways in which float16 training fails, and what mends each.", (), _demo_flags
    ),
    "doctor": _Command("Show the versions and the backend in use, and run a self-test."),
    "replay": _Command(
        "Run rules over a trace, and compare skipped steps and unused bits.",
        ("[TRACE.csv]",),
        _replay_flags,
    ),
    "rewrite": _Command(
        "Put loss scaling into a saved training graph.", ("SOURCE", "TARGET"), _rewrite_flags
    ),
}


def _overview() -> str:
    lines = [f"  {name:9}{command.summary}" for name, command in _COMMANDS.items()]
    footer = f"`{_PROGRAM} COMMAND --help` lists a command's flags."
    return "\n".join([f"Usage: {_PROGRAM} COMMAND [FLAGS]", "", *lines, "", footer])


def _help(usage: str, command: _Command, values: flags.FlagValues) -> str:
    lines = [f"Usage: {usage}", "", command.summary, ""]
    for name in values:
        flag = values[name]
        default = f" (default: {flag.default_as_str})" if flag.default is not None else ""
        description = textwrap.fill(flag.help + default, 72)
        lines += [f"  --{name}", textwrap.indent(description, " " * 6)]
    return "\n".join(lines).rstrip()


def _for_absl(arguments: Sequence[str]) -> Iterator[str]:
    """Allows two forms that absl lacks: `--train-op` for `--train_op`, and a bare `--plot`."""
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue="--"):
        if argument == "--plot" and (following.startswith("--") or following.endswith(".csv")):
            yield f"--plot={_DEFAULT_PLOT}"
        else:
            yield re.sub(r"^--\w[\w-]*", lambda f: "--" + f[0][2:].replace("-", "_"), argument)


def _run(arguments: Sequence[str]) -> int:
    if not arguments:
        raise ValueError(f"Give a command: {', '.join(_COMMANDS)}. --help says what each does.")
    name, *rest = arguments
    if name in ("-h", "--help", "help", "--version"):
        print(tf_lossscale.__version__ if name == "--version" else _overview())
        return 0
    if name not in _COMMANDS:
        raise checks.unknown("command", name, _COMMANDS)
    command, values = _COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    usage = " ".join([_PROGRAM, name, *command.operands, *(["[FLAGS]"] if len(values) else [])])
    if {"-h", "--help"} & set(rest):
        print(_help(usage, command, values))
        return 0
    operands = values([name, *_for_absl(rest)])[1:]
    required = [operand for operand in command.operands if not operand.startswith("[")]
    if not len(required) <= len(operands) <= len(command.operands):
        raise ValueError(f"Expected `{usage}`, but got {' '.join(operands) or 'no operands'}.")
    run = importlib.import_module(f"tf_lossscale.cli.{name}").run
    return int(run(*operands, **values.flag_values_dict()) or 0)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, without the program's name, and returns the exit status."""
    try:
        status = _run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As under `| head`. Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USERS_ERRORS as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        line = checks.shortened(" ".join(message.split()), _LONGEST_MESSAGE)
        print(f"{_PROGRAM}: {line}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return 130
