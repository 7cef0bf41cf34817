#!/bin/sh
# Usage: tests/slow/horovod.sh PYTHON WHEEL
# Builds Horovod against TensorFlow 2.15 in .venv-horovod, once, and runs test_horovod.py there.
set -eu

if [ $# -ne 2 ] || [ -z "$1" ]; then
  echo "Usage: $0 PYTHON WHEEL, where PYTHON is 3.10 or 3.11." >&2
  echo "With make: make horovod PYTHON_TF215=/path/to/python3.11" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/../.." && pwd)
environment=$root/.venv-horovod
install() { "$environment/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }

if [ ! -e "$environment/.built" ]; then
  echo "Building Horovod in .venv-horovod, which takes about ten minutes"
  "$1" -m venv "$environment"
  # Horovod's build files predate CMake 4.
  install tensorflow==2.15.1 "cmake<4" wheel pytest
  (
    export PATH="$environment/bin:$PATH" HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1
    export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1
    install --no-build-isolation horovod==0.28.1
  )
  touch "$environment/.built"
fi
install "$2"
# pip would keep an installed wheel of the same version.
install --force-reinstall --no-deps "$2"

# An empty folder, so that the tests import the installed wheel and not the checkout.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"$environment/bin/python" -m pytest -q -p no:cacheprovider "$root/tests/slow/test_horovod.py"
