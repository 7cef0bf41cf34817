# The C++ tests and the CUDA builds. pip builds the CPU library itself, through setup.py.

PYTHON ?= python3
NVCC ?= nvcc
CLANG_FORMAT ?= clang-format
# Machine code for the GPUs of this machine. See docs/reference/kernels.md to build for others.
CUDA_ARCH ?= native

flags = $(shell sed -n 's/^$(1) = \[\(.*\)\]/\1/p' flags.bzl | tr -d '",')
CXXFLAGS := $(call flags,COPTS) -I.. -g -Wall -Wextra -Werror
NVCCFLAGS := $(call flags,NVCCOPTS) $(addprefix -Xcompiler=,$(call flags,COPTS)) -I.. -arch=$(CUDA_ARCH)

CORE := $(wildcard core/*.cc)
HEADERS := $(wildcard */*.h) flags.bzl

.PHONY: test sanitize neon cuda-compile gpu gpu-test gpu-bench format format-check clean

test: build/core_test
	$<

# GCC 13's frames for finding a use after return are not aligned for AVX-512, and crash it.
sanitize: build/core_test_address build/core_test_thread
	ASAN_OPTIONS=detect_stack_use_after_return=0 build/core_test_address
	setarch -R build/core_test_thread  # Older ThreadSanitizers fail on wide address randomisation.

neon: build/core_test_aarch64
	qemu-aarch64 $<

# Needs nvcc and TensorFlow, but no GPU: compiles all CUDA code and checks that it registers.
cuda-compile:
	$(MAKE) build/cuda_test.sm_90 build/cuda_timing.sm_90 CUDA_ARCH=sm_90
	$(PYTHON) cuda/build.py --nvcc $(NVCC) --arch sm_80 --output build/libtfls.cuda.so

# Adds the GPU kernel to the tf_lossscale that $(PYTHON) imports.
gpu:
	$(PYTHON) cuda/build.py --nvcc $(NVCC) --arch $(CUDA_ARCH)

gpu-test: build/cuda_test.$(CUDA_ARCH)
	$<

gpu-bench: build/cuda_timing.$(CUDA_ARCH)
	cd .. && $(PYTHON) -m benchmarks.gpu kernels/$<

SOURCES := $(wildcard */*.h */*.cc */*.cu ../benchmarks/*.cc)
format:
	$(CLANG_FORMAT) -i $(SOURCES)

format-check:
	$(CLANG_FORMAT) --dry-run --Werror $(SOURCES)

clean:
	rm -rf build

CORE_TESTS := $(addprefix build/core_test,_address _thread _aarch64) build/core_test
build/core_test_%: CXXFLAGS += -DTFLS_INSTRUMENTED=1
build/core_test_address: CXXFLAGS += -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
build/core_test_thread: CXXFLAGS += -O1 -fsanitize=thread
build/core_test_aarch64: CXXFLAGS += -static
build/core_test_aarch64: override CXX = aarch64-linux-gnu-g++

$(CORE_TESTS): tests/core_test.cc $(CORE) $(HEADERS) | build
	$(CXX) $(CXXFLAGS) $(filter %.cc,$^) -o $@

build/cuda_scan.$(CUDA_ARCH).o: cuda/scan.cu $(HEADERS) | build
	$(NVCC) $(NVCCFLAGS) -c $< -o $@

build/cuda_test.$(CUDA_ARCH): tests/cuda_test.cc $(CORE) build/cuda_scan.$(CUDA_ARCH).o
	$(NVCC) $(NVCCFLAGS) $^ -o $@

build/cuda_timing.$(CUDA_ARCH): cuda/timing.cu build/cuda_scan.$(CUDA_ARCH).o
	$(NVCC) $(NVCCFLAGS) $^ -o $@

build:
	mkdir -p $@
