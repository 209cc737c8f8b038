# Every target sets up what it needs: .venv, the dependencies and the build.
PYTHON ?= python3
VENV := .venv
OUTER_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(VENV)/bin/python -m

# ninja cannot join this make's pool of jobs, and would complain about it.
unexport MAKEFLAGS

SOURCES := $(shell find csrc -type f)
BUILT := $(VENV)/.built

.PHONY: build demo test test-sanitize build-cuda-host test-cuda-host test-cuda-faults cuda-costs gpu-check \
	bench bench-kernels figures wheels test-matrix docs lint format clean

build: $(BUILT)

# $(call quietly,WHAT,COMMAND) shows the command's output only if it fails.
quietly = @echo "$(1)..."; mkdir -p build; { $(2); } > build/setup.log 2>&1 || { cat build/setup.log; exit 1; }

$(VENV)/.installed: requirements-dev.txt
	@test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(call quietly,Installing the dependencies into $(VENV),$(RUN) pip install -r requirements-dev.txt)
	@touch $@

$(VENV)/.linked: $(VENV)/.installed pyproject.toml
	$(call quietly,Linking kgscore into it,KGSCORE_PURE_PYTHON=1 $(RUN) pip install --no-build-isolation --no-deps --editable .)
	@touch $@

$(BUILT): $(VENV)/.linked setup.py $(SOURCES)
	$(call quietly,Compiling the kernels for a few minutes,$(VENV)/bin/python setup.py build_ext --inplace)
	@touch $@

demo: $(BUILT)
	@$(RUN) bench.demo $(if $(DATA),"$(DATA)") $(ARGS)

test: $(BUILT)
	$(RUN) pytest $(ARGS)

# pytest-benchmark's own table shows only when it has runs to compare.
bench: $(BUILT)
	KGSCORE_DATA="$(DATA)" $(RUN) pytest bench --quiet --disable-warnings \
		$(if $(findstring --benchmark-compare,$(ARGS)),,--benchmark-quiet) $(ARGS)

# $(call cmake_build,FOLDER,TARGET,OPTIONS)
cmake_build = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(abspath $(VENV))/bin/python" $(3) \
	&& cmake --build build/$(1) --target $(2)

bench-kernels: $(VENV)/.linked
	$(call cmake_build,host,kgscore_kernels)
	PYTHONPATH=build/host $(RUN) bench.kernels $(ARGS)

figures:
	$(MAKE) bench ARGS="--benchmark-json=build/figures.json $(ARGS)"
	$(RUN) bench.figures build/figures.json

test-sanitize: $(VENV)/.linked
	$(call cmake_build,asan,kgscore kgscore_kernels,-DKGSCORE_SANITIZE=address -DKGSCORE_EMULATE_BFLOAT16=ON \
		-DKGSCORE_EMULATE_AVX512=$$(grep -qs avx512bw /proc/cpuinfo && echo OFF || echo ON))
	PYTHONPATH=build/asan tests/on_library.sh address build/asan/libkgscore.so tests/test_raw_kernels.py -k "not reference" $(ARGS)

build-cuda-host: $(VENV)/.linked
	$(call cmake_build,host,kgscore_cuda_host)
	$(call cmake_build,host-address,kgscore_cuda_host,-DKGSCORE_SANITIZE=address)
	$(call cmake_build,host-thread,kgscore_cuda_host,-DKGSCORE_SANITIZE=thread)

# The sanitizers make the emulator many times slower, so they get the tests that reach every kernel's edges.
test-cuda-host: export KGSCORE_BACKEND = cuda-host
test-cuda-host: build-cuda-host
	KGSCORE_SHUFFLE=1 tests/on_library.sh none build/host/libkgscore_cuda_host.so $(or $(ARGS),-p tests.cuda.every_kernel)
	KGSCORE_SHUFFLE=4 KGSCORE_TENSOR_CORES=1 tests/on_library.sh none build/host/libkgscore_cuda_host.so \
		-k "autocast or masks or slices or test_bce_loss or test_cross_entropy or test_autograd"
	KGSCORE_SHUFFLE=2 tests/on_library.sh address build/host-address/libkgscore_cuda_host.so -m edges
	KGSCORE_SHUFFLE=3 tests/on_library.sh thread build/host-thread/libkgscore_cuda_host.so -m edges

test-cuda-faults: build-cuda-host
	$(VENV)/bin/python tests/cuda/plant_faults.py $(ARGS)

cuda-costs: $(VENV)/.linked
	$(call cmake_build,host,kgscore_cuda_host)
	KGSCORE_LIBRARY=build/host/libkgscore_cuda_host.so $(RUN) bench.cuda_costs $(ARGS)

# The one target that installs nothing: it uses the Python and the torch that are already there.
gpu-check:
	PATH="$(OUTER_PATH)" $(PYTHON) -m bench.gpu_check $(ARGS)

$(VENV)/.release: $(VENV)/.installed requirements-release.txt
	$(RUN) pip install --quiet -r requirements-release.txt
	touch $@

wheels: $(VENV)/.release
	$(RUN) release.wheels $(if $(CUDA),--cuda "$(CUDA)")

test-matrix: $(VENV)/.installed
	$(RUN) release.matrix $(WHEEL)

docs: $(VENV)/.installed
	$(RUN) mkdocs build --strict

CXX_FILES = $(shell find csrc tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: $(VENV)/.installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed
	$(RUN) ruff format .
	$(RUN) ruff check --fix .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist kgscore/_C.* $(BUILT)
