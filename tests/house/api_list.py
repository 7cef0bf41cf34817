"""Lists what the manual offers. `python tests/house/api_list.py` writes a release's list.

A line is one of:

    LossScaler.report(session=None)     a name under `tf_lossscale`, with its signature
    <plan>.updates                      a member of an object that `results` makes
    import tf_lossscale.replay          an import path
    $ replay --steps=10000              a command's flag, with its default
"""

import contextlib
import functools
import importlib
import inspect
import io
import math
import re
import tempfile
from pathlib import Path

import tensorflow as tf

import tf_lossscale as tfls
from tf_lossscale.cli.main import main

RELEASES = Path(__file__).with_name("releases")
ROOT = Path(__file__).parents[2]
KERAS_3 = hasattr(tf.keras, "version")
MODULES = ["", "v1.", "tf_keras.", *(["keras."] if KERAS_3 else []), "replay."]

ONLY_RETURNED = ("Diagnosis", "GradientStats", "Plan", "Report", "Skip", "v1.RewrittenGraph")

# What the manual promises of objects whose classes have no public name, or hide their fields.
MEMBERS = {
    "scaler": "rule on_overflow on_non_finite_loss patience sum_across_workers state",
    "state": "by_name load",
    "report": "scale steps skipped_steps stalled last_skip advice",
    "skip": "step cause variables",
    "stalled_error": "report",
    "rewritten_step": "plan scaler",
    "rewritten_graph": "train_op scaler plan",
    "automatic_scaler": "scaler",
    "imported_state": "writer key scale good_steps",
}


@functools.cache
def results():
    """One object of each kind in `MEMBERS`, got as a user gets it."""
    scaler, weight = tfls.LossScaler(), tf.Variable(1.0)
    scaler.update(tfls.GradientStats.from_amax(math.inf))
    report = scaler.report()

    @tfls.rewrite
    def step():
        with tf.GradientTape() as tape:
            loss = tf.square(weight)
        weight.assign_sub(tape.gradient(loss, weight))

    step()
    with tf.Graph().as_default():
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
        graph = tfls.v1.rewrite_graph(optimizer.minimize(tf.square(tf.Variable(1.0))))
    with tempfile.TemporaryDirectory() as folder:
        theirs = tf.train.Checkpoint(dynamic_scale=tf.Variable(8.0), step_counter=tf.Variable(3))
        imported = tfls.import_state(scaler, theirs.write(f"{folder}/theirs"))
    return {
        "scaler": scaler,
        "state": scaler.state,
        "report": report,
        "skip": report.last_skip,
        "stalled_error": tfls.StalledError(report),
        "rewritten_step": step,
        "rewritten_graph": graph,
        "automatic_scaler": tfls.v1.AutomaticLossScaler(),
        "imported_state": imported,
    }


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "cls")]


def shown(value):
    """A default, as the list has it."""
    return "..." if inspect.isfunction(value) else repr(value)


def signature(function):
    text = str(inspect.Signature(parameters_of(function)))
    return re.sub(r"<function .*? at 0x\w+>", "...", text)


def member_line(name, value):
    return name + (signature(value) if inspect.isroutine(value) else "")


@functools.cache
def manual_code():
    """All that the manual's pages set as code."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    text = "\n".join(page.read_text() for page in pages)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def is_shown(line):
    """Whether the manual has the name in a line, and for a member its owner's name too."""
    names = re.findall(r"\w+", re.sub(r"^<\w+>|\(.*", "", line))
    return all(re.search(rf"\b{name}\b", manual_code()) for name in names)


def describe(name, thing):
    is_exception = inspect.isclass(thing) and issubclass(thing, Exception)
    called = callable(thing) and not is_exception and name not in ONLY_RETURNED
    yield name + (signature(thing) if called else "")
    if inspect.isclass(thing):
        # What a framework's base class offers is that framework's to keep.
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("tf_lossscale")]
        for member in {key for kind in ours for key in vars(kind) if key[0] != "_"}:
            yield member_line(f"{name}.{member}", getattr(thing, member))


def public_things():
    for prefix in MODULES:
        module = importlib.import_module(f"tf_lossscale.{prefix}".rstrip("."))
        yield from ((prefix + name, getattr(module, name)) for name in module.__all__)


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*command, "--help"]) == 0
    return output.getvalue()


def command_lines():
    """Each command with its operands, and each of its flags, as `--help` gives them."""
    for command in re.findall(r"^  (\w+) ", help_of(), re.MULTILINE):
        usage, *flags = help_of(command).split("\n  --")
        yield "$ " + re.match(r"Usage: \S+ (.*)", usage)[1].removesuffix(" [FLAGS]")
        for flag in flags:
            default = re.search(r"\(default:\s+'(.*)'\)", flag, re.DOTALL)
            value = "=" + "".join(default[1].split()) if default else ""
            yield f"$ {command} --{flag.split()[0]}{value}"


def api_list():
    for name, thing in public_things():
        yield from filter(is_shown, describe(name, thing))
    for kind, members in MEMBERS.items():
        for member in filter(is_shown, members.split()):
            yield member_line(f"<{kind}>.{member}", getattr(results()[kind], member))
    for module in filter(None, MODULES):
        yield f"import tf_lossscale.{module.rstrip('.')}"
    yield from command_lines()


if __name__ == "__main__":
    assert KERAS_3, "Only an environment with Keras 3 has every name."
    text = "\n".join(sorted(api_list())) + "\n"
    (RELEASES / f"{tfls.__version__}.txt").write_text(text)
