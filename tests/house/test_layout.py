"""The source keeps to its layers, and to TensorFlow's public API."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tf_lossscale

PACKAGE = Path(tf_lossscale.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}

# A file or folder may import from its own layer and the ones below.
LAYERS = [
    {"cli", "replay", "__main__"},
    {"adapters", "keras", "tf_keras", "v1", "__init__"},
    {"diagnosis"},
    {"graph_rewrite"},
    {"precision"},
    {"monitoring"},
    {"scaler", "report"},
    {"step"},
    {"config"},
    {"gradients"},
    {"rules"},
    {"_tf", "_extras", "_types"},
]


def layer(path):
    name = re.split(r"[/.]", path)[0]
    (found,) = (at for at, names in enumerate(LAYERS) if name in names)
    return found


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would escape these tests."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_files(source):
    """The package's files that a source imports from, but for its top `__init__.py`."""
    for name in imports(source):
        package, *parts = name.split(".")
        while package == "tf_lossscale" and parts:
            stem = "/".join(parts)
            if found := {f"{stem}.py", f"{stem}/__init__.py"} & SOURCES.keys():
                yield found.pop()
                break
            parts.pop()


def upward_imports(path, source):
    return [other for other in imported_files(source) if layer(other) < layer(path)]


def in_import_order(sources):
    """Raises for a cycle among the files and folders that stand side by side in any folder."""
    sorter = graphlib.TopologicalSorter()
    for path, source in sources.items():
        for other in set(imported_files(source)) - {path}:
            a, b = path.split("/"), other.split("/")
            depth = next(at for at in range(len(a)) if a[at] != b[at]) + 1
            # A folder's `__init__.py` gathers its files, which may import each other through it.
            if b[depth - 1] != "__init__.py":
                sorter.add("/".join(a[:depth]), "/".join(b[:depth]))
    return list(sorter.static_order())


def private_uses(source):
    """Private modules of TensorFlow or Keras, and private attributes that we do not define."""
    private_module = re.compile(r"tensorflow\.(python|core|compiler)|(tf_)?keras\.src")
    found = [name for name in imports(source) if private_module.match(name)]
    for node in ast.walk(ast.parse(source)):
        name = None
        if isinstance(node, ast.Attribute) and not re.match(
            r"self$|cls$|super\(", ast.unparse(node.value)
        ):
            name = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
        if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name) and name not in OURS:
            found.append(name)
    return found


NAMED_TUPLES = {"_replace", "_fields", "_asdict", "_make"}
OURS = NAMED_TUPLES | {
    name
    for source in SOURCES.values()
    for name in re.findall(r"(?:def |self\.)(_[a-z]\w*)(?:\(self|\(cls|:| =)", source)
}


def test_imports_run_one_way():
    assert upward_imports("rules/x.py", "from tf_lossscale import scaler") == ["scaler.py"]
    assert {path: up for path in SOURCES if (up := upward_imports(path, SOURCES[path]))} == {}


def test_no_folders_or_files_import_each_other():
    assert "step" in in_import_order(SOURCES)
    with pytest.raises(graphlib.CycleError):
        in_import_order({**SOURCES, "adapters/x.py": "import tf_lossscale.keras"})


def test_one_folder_holds_every_private_use():
    users = {path: uses for path, source in SOURCES.items() if (uses := private_uses(source))}
    assert "_update_input" in users["_tf/ops.py"]
    assert {path: uses for path, uses in users.items() if not path.startswith("_tf/")} == {}


def test_nothing_switches_a_mode_of_the_whole_process():
    switch = re.compile(r"\b(run_functions_eagerly|(en|dis)able_control_flow_v2)$")
    for path, source in SOURCES.items():
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        assert not any(switch.search(ast.unparse(call.func)) for call in calls), path


def test_the_core_imports_no_keras():
    for path, source in SOURCES.items():
        if layer(path) >= layer("diagnosis"):
            assert not any(re.match(r"(tf_)?keras\b", name) for name in imports(source)), path
            assert not re.search(r"\btf\.keras\.\w", source), path


def test_tests_mirror_the_folders_under_names_of_their_own():
    tests = Path(__file__).parents[1]
    folders = {path.partition("/")[0] for path in SOURCES if "/" in path} - {"_tf"}
    assert [name for name in folders if not list((tests / name).rglob("test_*.py"))] == []
    # pytest imports each by its bare name, so one of two namesakes would hide the other.
    names = [path.name for path in tests.rglob("*.py") if path.name != "conftest.py"]
    assert {name for name in names if names.count(name) > 1} == set()


def test_importing_us_loads_nothing_optional():
    program = """
import sys, tensorflow
before = set(sys.modules)
import tf_lossscale
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
assert not {"tf_lossscale.v1", "tf_lossscale.cli", "tf_lossscale.keras"} & set(sys.modules)
"""
    run = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    )
    assert set(run.stdout.split()) - {"tomli"} == {"tf_lossscale"}
