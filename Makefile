# Needs Python, make and a C++ compiler. Each target creates the environment that it uses.

PYTHON ?= python3
# Estimators need TensorFlow 2.15, and that needs Python 3.11 or older.
PYTHON_TF215 ?= $(shell for p in $(PYTHON) python3.11 python3.10; do \
  $$p -c 'import sys; sys.exit(sys.version_info >= (3, 12))' 2>/dev/null && echo $$p && break; done)
# The newest Python that TensorFlow has a wheel for.
PYTHON_NEWEST ?= python3.14
# `make test` has 2.15.
TENSORFLOWS ?= 2.16 2.17 2.18 2.19 2.20 2.21 2.22 cpu
# Each worker holds a TensorFlow of its own, so more are not always faster.
JOBS ?= 2
TESTS ?= tests

# Pinned, since a new release of any may judge the same code differently.
LINTERS := clang-format==23.1.5 mypy==2.5.0 ruff==0.17.8

, := ,
NEW := $(CURDIR)/.venv
PRETRAINED := $(CURDIR)/.venv-pretrained
OLD := $(CURDIR)/.venv-tf2.15
EDITABLE := $(CURDIR)/.venv-quick
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
WHEEL = $$(echo dist/*.whl)
BUILD_INPUTS := pyproject.toml setup.py $(shell find kernels/core kernels/op kernels/flags.bzl)
SOURCES := $(BUILD_INPUTS) MANIFEST.in README.md \
  $(shell find tf_lossscale configs -not -path '*__pycache__*')

# Runs in an empty folder, so that the tests import the installed wheel and not the checkout.
pytest = folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && \
  "$(1)/bin/pytest" -q -p no:cacheprovider $(foreach path,$(2),"$(CURDIR)/$(path)")
# Some files share child processes between their tests. tests/selection.py gives their order.
PARALLEL := -n $(JOBS) --dist loadfile --no-loadscope-reorder
# By this, tests/selection.py chooses what 2.15 need not repeat.
PASSED := $(CURDIR)/build/passed-on-newest.txt
# pip would keep an installed wheel of the same version.
install = echo "Installing into $(notdir $(1)); TensorFlow takes a few minutes the first time" && \
  "$(1)/bin/python" $(PIP_INSTALL) "$(WHEEL)$(if $(2),[$(2)])" $(3) && \
  "$(1)/bin/python" $(PIP_INSTALL) --force-reinstall --no-deps "$(WHEEL)"
lint = "$(1)/bin/ruff" check . && "$(1)/bin/ruff" format --check . && "$(1)/bin/mypy" && \
  $(MAKE) -C kernels format-check CLANG_FORMAT="$(1)/bin/clang-format"
need_tf215 = test -n "$(PYTHON_TF215)" || \
  { echo "$@ needs Python 3.10 or 3.11: add PYTHON_TF215=/path/to/python3.11."; exit 1; }

.SILENT:
.PHONY: demo quick test test-newest test-tf2.15 lint bench stress installs layers horovod stablehlo \
  pretrained bytes tensorflows $(TENSORFLOWS:%=tensorflow-%) newest-python clean

demo: .venv/.demo
	.venv/bin/tf-lossscale demo

# What says most for its time. A test in these paths stays out if it is marked `lengthy`.
QUICK := tests/house tests/rules tests/config tests/replay tests/monitoring tests/test_scaler.py \
  tests/checkpoints/test_goldens.py tests/checkpoints/test_released_files.py \
  tests/graph_rewrite/find tests/graph_rewrite/decide tests/graph_rewrite/view/test_graph_view.py
quick: .venv-quick/.installed
	$(call lint,$(EDITABLE))
	$(call pytest,$(EDITABLE),$(QUICK)) $(PARALLEL) -m "not lengthy"

test: test-newest test-tf2.15

test-newest: .venv/.test
	$(call pytest,$(NEW),$(TESTS)) $(PARALLEL) --note-passed="$(PASSED)"

ifeq ($(PYTHON_TF215),)
test-tf2.15:
	@echo "Left out: the suite on TensorFlow 2.15, and with it every Estimator test."
	@echo "It needs Python 3.10 or 3.11: run make test PYTHON_TF215=/path/to/python3.11."
else
test-tf2.15: .venv-tf2.15/.test
	$(call pytest,$(OLD),$(TESTS)) $(PARALLEL) --passed-on-newest="$(PASSED)"
endif

lint: .venv/.lint
	$(call lint,$(NEW))

# The link puts the benchmarks on the path without the checkout's package, which has no kernel.
bench: .venv/.test
	mkdir -p build/bench && ln -sfn ../../benchmarks build/bench/benchmarks
	set -e; cd build/bench; for name in kernel training_step rewrite_pass autocast_pass import_time; do \
	  "$(NEW)/bin/python" -m benchmarks.$$name; \
	done

stress: .venv/.test
	$(call pytest,$(NEW),tests/slow/test_stress.py) --durations=0

installs: .venv/.test
	$(call pytest,$(NEW),tests/slow/test_installs.py)

layers: .venv/.test
	$(call pytest,$(NEW),tests/slow/test_keras_sweep.py) -n $(JOBS)

horovod: dist/.built
	$(need_tf215)
	tests/slow/horovod.sh "$(PYTHON_TF215)" "$(WHEEL)"

stablehlo: .venv/.test .venv-jax/.created
	export JAX_PYTHON="$(CURDIR)/.venv-jax/bin/python"; \
	  $(call pytest,$(NEW),tests/slow/test_stablehlo.py)

# Autocast on models that it downloads, and on XLA's compiler for a GPU.
pretrained: .venv-pretrained/.test
	mkdir -p build/bench && ln -sfn ../../benchmarks build/bench/benchmarks
	cd build/bench && "$(PRETRAINED)/bin/python" ../../examples/fine_tune_t5.py
	cd build/bench && "$(PRETRAINED)/bin/python" -m benchmarks.autocast_error

bytes: .venv/.test .venv-jax-cuda/.created
	mkdir -p build/bench && ln -sfn ../../benchmarks build/bench/benchmarks
	cd build/bench && "$(NEW)/bin/python" -m benchmarks.gpu_counts "$(CURDIR)/.venv-jax-cuda/bin/python"

# The one wheel on each TensorFlow, with the tests that lean on TensorFlow's insides.
portability = $(call install,$(1)) && \
  $(call pytest,$(1),tests) $(PARALLEL) --insides -k "not (keras2 or keras_2)"
tensorflows: $(TENSORFLOWS:%=tensorflow-%) newest-python

$(TENSORFLOWS:%=tensorflow-%): tensorflow-%: dist/.built .venv-tensorflow-%/.created
	$(call portability,$(CURDIR)/.venv-$@)

ifeq ($(shell command -v $(PYTHON_NEWEST)),)
newest-python:
	@echo "Left out: $(PYTHON_NEWEST), which is not installed. Add PYTHON_NEWEST=/path/to/it."
else
newest-python: dist/.built .venv-newest-python/.created
	$(call portability,$(CURDIR)/.venv-$@)
endif

clean:
	rm -rf .venv .venv-* dist build *.egg-info
	$(MAKE) -C kernels clean

.venv/.created:
	echo "Creating .venv"
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP_INSTALL) build
	touch $@

# The wheel is built from the sdist, which proves the sdist complete.
dist/.built: $(SOURCES) .venv/.created
	echo "Building the kernel and the wheel"
	rm -rf dist && mkdir dist
	.venv/bin/python -m build >dist/build.log 2>&1 || { cat dist/build.log; exit 1; }
	touch $@

.venv/.demo: dist/.built
	$(call install,$(NEW),tensorflow$(,)demo)
	touch $@

.venv/.test: dist/.built
	$(call install,$(NEW),tensorflow$(,)simulate$(,)test)
	touch $@

.venv/.lint: .venv/.test
	.venv/bin/python $(PIP_INSTALL) $(LINTERS)
	touch $@

# Apart from .venv, whose tests must see the wheel. Only a change to the kernel rebuilds it.
.venv-quick/.installed: $(BUILD_INPUTS)
	echo "Installing into .venv-quick; TensorFlow takes a few minutes the first time"
	$(PYTHON) -m venv .venv-quick
	.venv-quick/bin/python $(PIP_INSTALL) -e ".[tensorflow,simulate,test]" $(LINTERS)
	touch $@

# The runner has to work where there is no TensorFlow.
.venv-jax/.created:
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(PIP_INSTALL) "jax==0.10.*"
	touch $@

# The plug-in only compiles here, so it needs none of CUDA's libraries.
.venv-jax-cuda/.created:
	$(PYTHON) -m venv .venv-jax-cuda
	.venv-jax-cuda/bin/python $(PIP_INSTALL) jax==0.10.2 jaxlib==0.10.2 jax-cuda12-pjrt==0.10.2 \
	  jax-cuda12-plugin==0.10.2 nvidia-cuda-nvcc-cu12
	touch $@

.venv-pretrained/.test: dist/.built
	$(PYTHON) -m venv .venv-pretrained
	$(call install,$(PRETRAINED),tensorflow$(,)demo,tf-keras transformers==4.49.0)
	touch $@

.venv-tf2.15/.test: dist/.built
	$(PYTHON_TF215) -m venv .venv-tf2.15
	$(call install,$(OLD),test,tensorflow==2.15.1 tensorflow-probability==0.23.0)
	touch $@

# Takes a Python and a TensorFlow. With no extras, these also show that the package needs none.
# NumPy is held back as in pyproject.toml.
bare_environment = echo "Creating $(@D)" && $(1) -m venv --clear $(@D) && \
  $(@D)/bin/python $(PIP_INSTALL) $(2) "numpy<2.6" pytest pytest-xdist hypothesis && touch $@

# 2.16 and 2.17 need NumPy 1, on which the newest Keras fails by itself.
.venv-tensorflow-2.%/.created:
	$(need_tf215)
	$(call bare_environment,$(PYTHON_TF215),"tensorflow==2.$*.*" $(if $(filter 16 17,$*),"keras<3.8"))

.venv-tensorflow-cpu/.created:
	$(call bare_environment,$(PYTHON),tensorflow-cpu)

.venv-newest-python/.created:
	$(call bare_environment,$(PYTHON_NEWEST),tensorflow)
