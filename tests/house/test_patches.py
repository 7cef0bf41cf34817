"""`_tf/patches.py` lists every patch and every read of frames, and nothing else."""

import ast
import importlib
import importlib.util
import inspect
import operator
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from frameworks import KERAS_VERSIONS, adapter_of, keras_of

import tf_lossscale as tfls
from tf_lossscale._tf import patches
from tf_lossscale._tf.patching import Entry, FrameRead, Patch

PACKAGE = Path(tfls.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
LIST, MEANS = "_tf/patches.py", "_tf/patching.py"
ENTRIES = {name: one for name, one in vars(patches).items() if isinstance(one, Entry)}

# These set attributes whose names they compute, and no code of a library's stands under them.
COMPUTED_NAMES = {
    "adapters/keras_wrapper.py": "hands the user's own assignment to the inner optimizer",
    "adapters/model/optimizers.py": "puts a bare optimizer where its wrapper was",
    "graph_rewrite/autocasting.py": "keeps a method's traces on its instance",
    "graph_rewrite/function.py": "keeps a method's step on its instance",
    "step/state.py": "sets a rule's fields on a module of its own",
}
FRAME_READS = {"currentframe", "_getframe", "walk_stack", "walk_tb", "extract_stack"}
FRAME_READS |= {"f_back", "f_locals", "f_globals", "tb_frame", "traceback", "_traceback"}


def packages_for(package):
    """The installed packages that the start of a target stands for."""
    if not package.startswith("keras"):
        return [package]
    found = [name for name in ("keras", "tf_keras") if importlib.util.find_spec(name)]
    versions = {name: importlib.import_module(name).__version__[0] for name in found}
    return [name for name in found if package in ("keras", f"keras{versions[name]}")]


def places_of(target):
    """The module or class that has a target, in each package that should, and the target's name."""
    module, path = target.split(":")
    package, dot, submodule = module.partition(".")
    owner, _, name = path.rpartition(".")
    modules = [importlib.import_module(one + dot + submodule) for one in packages_for(package)]
    return [operator.attrgetter(owner)(one) if owner else one for one in modules], name


def has(owner, name):
    """Whether a module or class has a name, or the class's code gives it to each instance."""
    if hasattr(owner, name):
        return True
    bases = getattr(owner, "__mro__", ())
    bases = [one for one in bases if any(map(inspect.isfunction, vars(one).values()))]
    return any(re.search(rf"self\.{name}\b[^=\n]* = ", inspect.getsource(one)) for one in bases)


@pytest.mark.parametrize("name", ENTRIES)
def test_each_target_exists(name):
    entry, functions = ENTRIES[name], []
    for target in entry.targets:
        owners, attribute = places_of(target)
        assert all(has(owner, attribute) for owner in owners), target
        functions += [getattr(owner, attribute, None) for owner in owners]
    if isinstance(entry, FrameRead):
        for function in functions:
            code = inspect.unwrap(function).__code__
            assert {*code.co_varnames, *code.co_cellvars} & set(entry.variables), function


def test_a_missing_target_is_noticed():
    assert has(tf.Graph, "_collections") and not has(tf.Graph, "_collection")
    assert not has(tf.nest, "flattened")


def test_each_entry_is_used():
    used = {
        name for text in SOURCES.values() for name in re.findall(r"patches\.([A-Z]\w+)\.", text)
    }
    assert used == ENTRIES.keys()


def test_an_entry_is_held_to_what_it_names():
    graph = tf.Graph()
    with pytest.raises(LookupError, match="finalize"):
        patches.SESSION_FETCHES.put(graph, "finalize", print)
    assert graph.finalize is not print
    with pytest.raises(LookupError, match="graph"):
        next(patches.RUNNING_SESSION.calls()).variable("graph")


def test_what_is_lent_is_taken_back_after_an_error():
    class Base:
        inherited = own = "base"

    class Derived(Base):
        own = "derived"

    patch = Patch(("module:Base.inherited", "module:Base.own"), "", "")
    for owner in (Derived, Derived()):
        before = dict(vars(owner))
        with pytest.raises(KeyError), patch.lent(owner, {"inherited": "ours", "own": "ours"}):
            assert (owner.inherited, owner.own) == ("ours", "ours")
            raise KeyError
        assert dict(vars(owner)) == before


class Source:
    """Finds what goes round the list in one file's text."""

    def __init__(self, text, constants):
        self.nodes, self.constants = list(ast.walk(ast.parse(text))), constants
        methods = {m for node in self.nodes if isinstance(node, ast.ClassDef) for m in node.body}
        self.functions = {
            node.name for node in {*self.nodes} - methods if isinstance(node, ast.FunctionDef)
        }
        self.foreign = set()
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    if re.match(r"tensorflow|(tf_)?keras", getattr(node, "module", alias.name)):
                        self.foreign.add(alias.asname or alias.name.partition(".")[0])

    def frame_reads(self):
        for node in self.nodes:
            name = getattr(node, "attr", None) or getattr(node, "name", None)
            if name in FRAME_READS or (name == "stack" and ast.unparse(node) == "inspect.stack"):
                yield name

    def other_means(self):
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from re.findall(r"\b(?:wrapt|mock)\b", ast.unparse(node))
            elif isinstance(node, ast.Call):
                yield from re.findall(r"^(?:Patch|FrameRead|StackRead)$", ast.unparse(node.func))

    def stores(self):
        """Each object whose attribute is set, the name's expression, and whether code is stored."""
        tables = {}
        for node in (one for one in self.nodes if isinstance(one, ast.Assign)):
            if owner := self._whose_table(node.value, {}):
                tables[ast.unparse(node.targets[0])] = owner
        for node in self.nodes:
            for target in node.targets if isinstance(node, ast.Assign) else ():
                if isinstance(target, ast.Attribute):
                    root = ast.unparse(target).partition(".")[0]
                    if root in self.foreign or self._is_code(node.value):
                        yield ast.unparse(target.value), ast.Constant(target.attr)
                elif owner := self._whose_table(getattr(target, "value", None), tables):
                    yield owner, target.slice
            if not isinstance(node, ast.Call):
                continue
            if ast.unparse(node.func) in ("setattr", "object.__setattr__"):
                owner, name, value = node.args
                if ast.unparse(owner) in self.foreign or not isinstance(value, ast.Constant):
                    yield ast.unparse(owner), name
            elif getattr(node.func, "attr", None) in ("update", "setdefault") and (
                owner := self._whose_table(node.func.value, tables)
            ):
                yield owner, node.args[0] if node.args else node

    def patches(self):
        """The stores on objects that are not ours, but for marks. A computed name is `None`."""
        for owner, key in self.stores():
            name = self.constants.get(key.id) if isinstance(key, ast.Name) else None
            name = key.value if isinstance(key, ast.Constant) else name
            is_ours = owner == "self" or (owner[0].isupper() and owner not in self.foreign)
            if not is_ours and not str(name).startswith("_tfls_"):
                yield name

    def _whose_table(self, node, tables):
        text = ast.unparse(node) if isinstance(node, ast.AST) else ""
        found = re.fullmatch(r"vars\(([\w.]+)\)|([\w.]+)\.__dict__", text)
        return (found[1] or found[2]) if found else tables.get(text)

    def _is_code(self, value):
        if isinstance(value, ast.Call):
            return bool(re.search(r"partial|wrap|MethodType|property", ast.unparse(value.func)))
        return isinstance(value, ast.Lambda) or getattr(value, "id", None) in self.functions


def source_of(path):
    """A file of the package, with the strings that it defines or imports."""
    strings = {}
    for text in (*SOURCES.values(), SOURCES[path]):
        for names, values in re.findall(r'^([A-Z_, ]+) = ("\w+"(?:, "\w+")*)$', text, re.MULTILINE):
            strings.update(zip(names.split(", "), re.findall(r"\w+", values), strict=False))
    return Source(SOURCES[path], strings)


def test_nothing_goes_round_the_list():
    found = {}
    for path in SOURCES.keys() - {MEANS}:
        source = source_of(path)
        patched = [name for name in source.patches() if name or path not in COMPUTED_NAMES]
        found[path] = [
            *source.frame_reads(),
            *patched,
            *(source.other_means() if path != LIST else ()),
        ]
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "import tensorflow as tf\ntf.nest.flatten = other",
        "def ours(): ...\nmodel.fit = ours",
        "model.fit = lambda: None",
        "model.fit = functools.partial(ours, model)",
        "setattr(model, 'fit', ours)",
        "vars(model)['fit'] = ours",
        "model.__dict__[name] = ours",
        "own = vars(model)\nown['fit'] = ours",
        "vars(model).update(fit=ours)",
        "import wrapt",
        "Patch(('keras:Model.fit',), '', '')",
        "import inspect\ninspect.stack()",
        "from sys import _getframe",
        "op.traceback",
    ],
)
def test_going_round_the_list_is_noticed(text):
    source = Source(text, {})
    assert [*source.frame_reads(), *source.patches(), *source.other_means()]


def is_our_code(value):
    if type(value) is types.FunctionType:
        return value.__code__.co_filename.startswith(str(PACKAGE))
    if type(value) in (list, tuple):
        return any(type(one) is types.FunctionType and is_our_code(one) for one in value[:20])
    inside = {"property": "fset", "partial": "func", "method": "__func__"}
    inside["FunctionWrapper"] = "_self_wrapper"
    part = inside.get(type(value).__name__)
    return part is not None and is_our_code(getattr(value, part, None))


def our_code_in(owner):
    return {name for name, value in list(vars(owner).items()) if is_our_code(value)}


@pytest.mark.parametrize("version", KERAS_VERSIONS)
def test_after_training_the_libraries_hold_no_code_of_ours_that_is_not_listed(version):
    keras, adapter, x = keras_of(version), adapter_of(version), np.ones((2, 1), np.float32)
    models = [keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]) for _ in range(2)]
    models[0].compile(adapter.LossScaleOptimizer(keras.optimizers.SGD()), "mse", run_eagerly=True)
    models[1].compile("sgd", "mse")
    adapter.rewrite_model(models[1])
    for model in models:
        model.fit(x, x, verbose=0)

    modules = [
        module
        for name, module in list(sys.modules.items())
        if re.match(r"tensorflow\.python\.|(tf_)?keras\.src\.", name)
    ]
    classes = {one for m in modules for one in list(vars(m).values()) if type(one) is type}
    classes |= set(keras.Model.__mro__)
    owners = [*modules, *classes, *models, models[1].optimizer]
    found = {name for owner in owners for name in our_code_in(owner)}
    listed = [target for one in ENTRIES.values() if type(one) is Patch for target in one.targets]
    assert {"_save_state", "imperative_grad", "FUNC_GRAPH_TRANSFORMS", "train_step"} <= found
    assert found - {re.split("[:.]", target)[-1] for target in listed} == set()
