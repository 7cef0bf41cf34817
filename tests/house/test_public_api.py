"""Today's API has every name in the manual, and accepts every call that a release's manual had.

A new name or a new optional argument needs no change here. A deliberate break takes its line out
of the list in `releases/`, and gives the upgrade step in the changelog.
"""

import ast
import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest
from api_list import (
    KERAS_3,
    RELEASES,
    command_lines,
    is_shown,
    manual_code,
    parameters_of,
    public_things,
    results,
    shown,
)

import tf_lossscale as tfls

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "api.md"


def released_lines():
    lines = {line for path in RELEASES.glob("*.txt") for line in path.read_text().splitlines()}
    return sorted(x for x in lines if KERAS_3 or not re.match(r"(import \w+\.)?keras\b", x))


def look_up(name):
    if member := re.fullmatch(r"<(\w+)>\.(.*)", name):
        return operator.attrgetter(member[2])(results()[member[1]])
    return operator.attrgetter(name)(tfls)


def check_accepts(function, released):
    """Raises unless every call that fits the signature `released` means the same to `function`."""
    old = ast.parse(f"def f{released}: pass").body[0].args
    today = inspect.Signature(parameters_of(function))
    by_position = [one.arg for one in old.posonlyargs + old.args]
    by_name = [one.arg for one in old.args + old.kwonlyargs]
    defaults = dict(zip(reversed(by_position), reversed(old.defaults), strict=False))
    defaults |= {one.arg: x for one, x in zip(old.kwonlyargs, old.kw_defaults, strict=True) if x}

    # Each argument's value is its own name, which shows where it lands.
    def call(positions, names):
        bound = today.bind(*positions, **{name: name for name in names if name not in positions})
        for name, value in bound.arguments.items():
            if isinstance(value, str) and value in by_name and value != name:
                raise TypeError(f"{value!r} now lands in {name!r}")

    required = [name for name in by_position + by_name if name not in defaults]
    call([name for name in by_position if name in required], required)
    call([one.arg for one in old.posonlyargs], by_name)
    call(by_position + ["more"] * 50 * bool(old.vararg), by_name + ["more_"] * bool(old.kwarg))
    for name in defaults.keys() & today.parameters.keys():
        was, now = ast.unparse(defaults[name]), shown(today.parameters[name].default)
        if was != now:
            raise TypeError(f"the default of {name!r} was {was}, and is now {now}")


def check_line(line):
    if line.startswith("import "):
        importlib.import_module(line.removeprefix("import "))
        return
    name, bracket, rest = line.partition("(")
    thing = look_up(name)
    if bracket:
        check_accepts(thing, bracket + rest)


def test_every_name_in_the_manual_exists():
    names = set(re.findall(r"\btfls\.(\w+(?:\.\w+)*)", manual_code()))
    assert {"rewrite", "v1.rewrite_graph"} <= names
    for name in names:
        if KERAS_3 or not re.match(r"keras\b", name):
            look_up(name)


def test_only_what_the_manual_shows_is_listed():
    assert is_shown("LossScaler.report(session=None)") and is_shown("<report>.advice")
    assert not is_shown("RewriteError.ag_pass_through")


def test_every_released_name_and_call_is_accepted():
    broken = {}
    for line in released_lines():
        try:
            if not line.startswith("$"):
                check_line(line)
        except (AttributeError, ImportError, TypeError) as error:
            broken[line] = str(error)
    assert broken == {}


def test_every_released_command_and_flag_is_kept_with_its_default():
    released = {line for line in released_lines() if line.startswith("$")}
    assert "$ replay --rules=backoff,adaptive" in released
    assert released - set(command_lines()) == set()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b=1, *, c=2: None,
        lambda a, b=1, new=0, *, c=2, newer=0: None,
        lambda a, b=1, c=2, **options: None,
    ],
)
def test_an_addition_is_no_break(function):
    check_accepts(function, "(a, b=1, *, c=2)")


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b=1, **more: None,
        lambda a, b=1, *rest, c=2: None,
        lambda a, b=1, *rest, c=3, **more: None,
        lambda a, b, *rest, c=2, **more: None,
        lambda a, *rest, b=1, c=2, new, **more: None,
        lambda a, new=0, b=1, *rest, c=2, **more: None,
        lambda renamed, b=1, *rest, c=2, **more: None,
        lambda a, /, b=1, *rest, c=2, **more: None,
    ],
)
def test_a_break_is_noticed(function):
    with pytest.raises(TypeError):
        check_accepts(function, "(a, b=1, *args, c=2, **kwargs)")


def test_the_manual_lists_every_public_name():
    manual = MANUAL.read_text()
    names = [name for name, _ in public_things() if not name.startswith("replay.")]
    assert [name for name in names if f"`{name}" not in manual] == []
