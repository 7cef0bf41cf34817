"""Other ways to install than the wheel: `make installs`."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
USE = """
import tensorflow as tf, tf_lossscale as tfls
amaxes = [float(tfls.check_gradients([tf.constant([1.0, -3.0])]).amax) for _ in range(2)]
print(tfls.__file__, tfls.backend(), amaxes, float(tfls.LossScaler("torch").loss_scale))
"""


def install_and_use(requirement, folder, **environment):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        folder,
    ]
    subprocess.run([*pip, requirement], check=True, env={**os.environ, **environment})
    return subprocess.run(
        [sys.executable, "-W", "always::RuntimeWarning", "-c", USE],
        cwd=folder,
        check=True,
        capture_output=True,
        text=True,
    )


def test_from_a_git_url(tmp_path):
    run = install_and_use(f"git+{ROOT.as_uri()}", tmp_path)
    assert run.stdout == f"{tmp_path}/tf_lossscale/__init__.py fused [3.0, 3.0] 65536.0\n"
    assert (tmp_path / "tf_lossscale" / "py.typed").exists()
    assert list(tmp_path.glob("*.dist-info/licenses/LICENSE"))


def test_without_a_compiler(tmp_path):
    (sdist,) = (ROOT / "dist").glob("*.tar.gz")
    run = install_and_use(sdist, tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert run.stdout == f"{tmp_path}/tf_lossscale/__init__.py stock [3.0, 3.0] 65536.0\n"
    assert run.stderr.count("RuntimeWarning: tf_lossscale uses slower stock ops") == 1


def test_the_wheel_holds_every_module_and_preset():
    (wheel,) = (ROOT / "dist").glob("*.whl")
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tf_lossscale/**/*.py")}
    presets = {f"tf_lossscale/configs/{path.name}" for path in ROOT.glob("configs/*.toml")}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if name.endswith((".py", ".toml"))}
    assert held == modules | presets
