"""Which tests run on which TensorFlow, and in what order. A pytest plug-in.

The newest TensorFlow runs every test. 2.15 then leaves a test out only if it has just passed
there. So what the newest skips, or does not even collect, always runs on 2.15, listed here or not.
"""

import collections
import zlib
from pathlib import Path

import pytest

#: What leans on private APIs. `make tensorflows` runs these alone, with no extra installed.
INSIDES = (
    "tests/adapters/test_keras_wrappers.py",
    "tests/checkpoints/test_carrying.py",
    "tests/diagnosis/test_diagnosed_autocast.py",
    "tests/gradients/test_backend.py",
    "tests/graph_rewrite/test_registered_rewrite.py",
    "tests/graph_rewrite/test_retargeting.py",
    "tests/graph_rewrite/test_rewrite_entry_points.py",
    "tests/graph_rewrite/view/",
    "tests/house/test_patches.py",
    "tests/precision/test_autocast_keras.py",
    "tests/step/test_alarm.py",
    "tests/step/test_packed_state.py",
    "tests/v1/test_automatic_scaler.py",
)
#: What 2.15 runs in full, even where it has passed on the newest.
CAN_DIFFER = (
    *INSIDES,
    # Keras 2 as TensorFlow shipped it, and stored formats.
    "tests/adapters/",
    "tests/checkpoints/",
    # Sessions.
    "tests/gpu/test_gpu_opening.py",
    "tests/graph_rewrite/test_session_rewrite.py",
    "tests/step/test_servers.py",
    "tests/v1/",
    # On 2.15 these check more under the same names, such as a page's Estimators.
    "tests/config/test_config_originals.py",
    "tests/house/",
)
#: Of each other file, 2.15 repeats one test in this many.
SAMPLE = 6
#: Few tests that take long. Started last, one would keep a worker busy while the other idles.
STARTED_FIRST = (
    "tests/checkpoints/test_resuming.py",
    "tests/cli/test_demo.py",
    "tests/examples/",
    "tests/house/test_manual.py",
    "tests/step/test_estimator_cluster.py",
    "tests/step/test_workers.py",
)


def pytest_addoption(parser):
    parser.addoption("--insides", action="store_true", help="only what leans on private APIs")
    parser.addoption("--note-passed", type=Path, help="a file for the names of what passes")
    parser.addoption("--passed-on-newest", type=Path, help="such a file, to repeat less of it")


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.option.note_passed) and not hasattr(config, "workerinput"):
        names = [report.nodeid for report in terminalreporter.stats.get("passed", [])]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(names))


def pytest_ignore_collect(collection_path, config):
    # Before the import, since another file may need an extra.
    if config.option.insides and collection_path.is_file():
        name = collection_path.relative_to(config.rootpath).as_posix()
        return None if name.startswith(INSIDES) else True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (path := config.option.passed_on_newest) and path.exists():
        passed = set(path.read_text().splitlines())
        left_out = _needless([item.nodeid for item in items if item.nodeid in passed])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
        items[:] = [item for item in items if item.nodeid not in left_out]
    if hasattr(config, "workerinput"):
        _put_long_files_first(items)


def _file_of(name):
    return name.partition("::")[0]


def _needless(passed):
    files = collections.defaultdict(list)
    for name in passed:
        if not name.startswith(CAN_DIFFER):
            files[_file_of(name)].append(name)
    needless = set()
    for names in files.values():
        # By a hash, since every sixth in order could be the same parameter each time.
        names.sort(key=lambda name: zlib.crc32(name.encode()))
        needless.update(names[1 + (len(names) - 1) // SAMPLE :])
    return needless


def _put_long_files_first(items):
    sizes = collections.Counter(_file_of(item.nodeid) for item in items)

    def place(item):
        file = _file_of(item.nodeid)
        return not file.startswith(STARTED_FIRST), -sizes[file], file

    items.sort(key=place)
