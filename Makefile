# Each target sets up what it needs: Python packages in .venv, and builds under build/.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
# Passed on to the target's program: make test ARGS="-k softmax"
ARGS ?=
# What `make compare` compares this tree with.
BASE ?= HEAD
# How long each fuzzer runs.
MINUTES ?= 10
# PyTorch's and PyTorch/XLA's own tests, which are no part of this repository.
CONFORMANCE ?= ../shared/conformance

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

ifeq ($(shell uname -m),aarch64)
CROSS := x86_64
CROSS_PACKAGES := gcc-x86-64-linux-gnu libc6-dev-amd64-cross
else
CROSS := aarch64
CROSS_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
endif
TOOLCHAIN := $(CURDIR)/cmake/cross.cmake

C_FILES = $(shell find include src python tests bench examples -name '*.[ch]')
# Test processes share the cores, so their idle threads must sleep.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal
CTEST := $(BIN)/ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir
# This sweep would take as long as all the other tests together where code is emulated or instrumented.
WITHOUT_SWEEP := --exclude-regex test_conv_bound
INSTALL := $(BIN)/pip install --quiet --no-compile
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DWICK_TESTS=ON
LIBFUZZER = -timeout=20 -max_total_time=$$((60 * $(MINUTES))) -print_final_stats=1
COMPILE := $(BIN)/cmake --build
INSTALL_EXTENSION := $(BIN)/cmake --install build/release --component python --prefix python >/dev/null
WHEEL := $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheels
# The files in requirements/ that a target needs, as prerequisites.
with = $(1:%=$(VENV)/.with-%)
# A copy of the package around the extension of another build.
stage = rm -rf $(1)/python && mkdir $(1)/python && cp -r python/wick $(1)/python && rm -f $(1)/python/wick/*.so && \
	$(BIN)/cmake --install $(1) --component python --prefix $(1)/python

.PHONY: help demo test lint docs format sanitize cross avx512 bochs fuzz fuzz-programs fuzz-api fuzz-model fuzzers sweeps tsan coverage conformance models libraries cuda gpu opinfo compare bench wheel build clean configure cross-compiler

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' Makefile

demo: configure ## Classify a photo with a pretrained ResNet-18, beside eager PyTorch
	@$(COMPILE) build/release --parallel $(JOBS) --target _native
	@$(INSTALL_EXTENSION)
	@$(BIN)/python examples/classify.py $(ARGS)

test: build ## Run the C and Python tests
	$(CTEST) build/release
	$(PYTEST) $(ARGS)

lint: configure $(call with,lint test docs) ## Check formatting, lint, types and layers
	$(BIN)/python scripts/layers.py
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py build/release

docs: $(call with,docs) ## Build the manual into build/site, and check its links
	$(BIN)/mkdocs build

format: $(call with,lint) ## Format the sources
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FILES)

sanitize: $(VENV)/.installed ## Run the C tests under ASan and UBSan
	$(CONFIGURE) -B build/sanitize -DWICK_PYTHON=OFF -DWICK_SANITIZE=address,undefined
	$(COMPILE) build/sanitize --parallel $(JOBS)
	$(CTEST) build/sanitize $(WITHOUT_SWEEP)

cross: $(VENV)/.installed cross-compiler ## Run the other architecture's C tests under qemu-user
	-@scripts/system-packages qemu-user
	$(CONFIGURE) -B build/cross -DWICK_PYTHON=OFF --toolchain $(TOOLCHAIN)
	$(COMPILE) build/cross --parallel $(JOBS)
	$(CTEST) build/cross $(WITHOUT_SWEEP)

avx512: $(VENV)/.installed ## Run the C tests with AVX-512 emulated on AVX2
	-@scripts/system-packages libsimde-dev
	$(CONFIGURE) -B build/avx512 -DWICK_PYTHON=OFF -DWICK_EMULATE_AVX512=ON
	$(COMPILE) build/avx512 --parallel $(JOBS)
	$(CTEST) build/avx512

bochs: build ## Run the JIT's AVX-512 code on an emulated processor
	scripts/bochs build/release test_guard_pages "test_jit 1 avx512"

fuzz: fuzz-programs fuzz-api fuzz-model sweeps ## Run the next four

fuzz-programs: build ## Run random programs against eager for MINUTES, and shrink those that fail
	@PYTHONPATH=tests $(BIN)/python -m fuzz --minutes $(MINUTES) $(ARGS)

fuzz-api: fuzzers ## Run libFuzzer on the C API for MINUTES
	cd build/fuzz && ./fuzz_api corpus -max_len=256 -len_control=0 $(LIBFUZZER)

fuzz-model: fuzzers ## Run libFuzzer on the loader of model files for MINUTES
	cp tests/export/*/*.wick build/fuzz/models
	cd build/fuzz && ./fuzz_model models -max_len=65536 -entropic=0 $(LIBFUZZER)

sweeps: build ## Run the tests marked slow: long sweeps, huge tensors and the soak
	$(PYTEST) -m slow --ignore tests/models --ignore tests/examples --ignore tests/integrations --ignore tests/scripts $(ARGS)

tsan: $(VENV)/.installed ## Run the tests of threads under ThreadSanitizer, in C and from Python
	$(CONFIGURE) -B build/tsan -DPython_EXECUTABLE=$(BIN)/python -DWICK_SANITIZE=thread
	$(COMPILE) build/tsan --parallel $(JOBS) --target _native test_team test_trace test_spmd
	$(CTEST) build/tsan --tests-regex 'test_(team|trace|spmd)$$'
	$(call stage,build/tsan)
	PYTHONPATH=build/tsan/python OMP_WAIT_POLICY=passive LD_PRELOAD=$$($(CC) -print-file-name=libtsan.so) \
		TSAN_OPTIONS="halt_on_error=1 report_mutex_bugs=0 suppressions=tests/stress/tsan.supp" \
		$(BIN)/python -m pytest --capture=no tests/stress/test_threads.py

coverage: $(VENV)/.installed ## Measure how many lines of the C core the tests run
	$(CONFIGURE) -B build/coverage -DPython_EXECUTABLE=$(BIN)/python -DWICK_COVERAGE=ON
	$(COMPILE) build/coverage --parallel $(JOBS)
	$(call stage,build/coverage)
	find build/coverage -name '*.gcda' -delete
	PYTHONPATH=$(CURDIR)/build/coverage/python $(BIN)/pytest -m '' tests/stress/test_allocations.py
	$(CTEST) build/coverage --tests-regex 'test_(runtime|team)$$'
	$(BIN)/python scripts/line_coverage.py build/coverage --allocations
	$(CTEST) build/coverage
	PYTHONPATH=$(CURDIR)/build/coverage/python $(PYTEST) $(ARGS)
	$(BIN)/python scripts/line_coverage.py build/coverage

# The torch_xla layer stays out of .venv, where its presence would change what Transformers does.
conformance: build ## Run the torch_xla and torch._lazy suites in CONFORMANCE; ARGS names some
ifeq ($(wildcard $(CONFORMANCE)/run),)
	@echo "Nothing to do: $(CONFORMANCE) holds no conformance suites."
else
	rm -rf build/compat
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target build/compat ./compat
	PYTHONPATH=$(CURDIR)/build/compat $(CONFORMANCE)/run $(ARGS)
endif

models: build ## Run pretrained Hugging Face models and the examples on them; downloads 2.3 GB
	-@scripts/system-packages espeak-ng
	$(BIN)/pytest -m slow tests/models tests/examples tests/scripts $(ARGS)

libraries: build $(call with,libraries) ## Run a job in each of Lightning, diffusers and other libraries
	$(BIN)/pytest -m slow tests/integrations $(ARGS)

cuda: build ## Test the CUDA target on a mock driver, and give its kernels to ptxas; ARGS="-m slow" runs the sweeps
	rm -rf build/ptx && mkdir build/ptx
	MOCK_CUDA_PTX=build/ptx $(PYTEST) -p cuda.mock.plugin tests/cuda $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m cuda.assemble build/ptx

# It installs nothing, so .venv stays off the path.
gpu: ## On a machine with a GPU and no network: build with its PYTHON, test, and time models
	PATH="$${PATH#$(BIN):}" scripts/gpu $(PYTHON) $(CONFORMANCE)

opinfo: build ## Check PyTorch's operator samples on both front ends; ARGS=--help lists the options
	@PYTHONPATH=tests OMP_WAIT_POLICY=passive $(BIN)/python -m opinfo $(ARGS)

compare: build ## Compare result bits and schedules with the commit BASE; ARGS=--help lists the options
	@$(BIN)/python scripts/compare.py $(BASE) $(ARGS)

bench: build $(call with,bench) ## Time Wick beside its peers; ARGS=--help lists the options
	-@scripts/system-packages libtcmalloc-minimal4 libjemalloc2
	-@scripts/llama-cpp $(if $(findstring --avx2,$(ARGS)),avx2,native) >/dev/null
	@$(BIN)/python -m bench $(ARGS)

wheel: $(call with,wheel) cross-compiler ## Build the x86-64 and aarch64 wheels into dist/
	rm -rf build/wheels dist
	$(WHEEL) -C build-dir=build/wheel-native .
	_PYTHON_HOST_PLATFORM=linux-$(CROSS) CMAKE_TOOLCHAIN_FILE=$(TOOLCHAIN) $(WHEEL) -C build-dir=build/wheel-cross .
	for wheel in build/wheels/*.whl; do $(BIN)/auditwheel repair --wheel-dir dist $$wheel || exit; done

build: configure $(call with,test) ## Build the library, the extension and the C programs
	@$(COMPILE) build/release --parallel $(JOBS)
	@$(INSTALL_EXTENSION)

clean: ## Remove all that was built; .venv stays
	rm -rf build dist compile_commands.json python/wick/*.so

configure: build/release/build.ninja
	@$(COMPILE) build/release --target build.ninja >/dev/null

build/release/build.ninja: | $(VENV)/.installed
	$(CONFIGURE) -B build/release -DPython_EXECUTABLE=$(BIN)/python
	ln -sf build/release/compile_commands.json .

fuzzers: $(VENV)/.installed
	-@scripts/system-packages clang libclang-rt-dev
	$(CONFIGURE) -B build/fuzz -DCMAKE_C_COMPILER=clang -DWICK_PYTHON=OFF -DWICK_FUZZER=ON -DWICK_SANITIZE=address,undefined
	$(COMPILE) build/fuzz --parallel $(JOBS) --target fuzz_api fuzz_model
	mkdir -p build/fuzz/corpus build/fuzz/models

cross-compiler:
	-@scripts/system-packages $(CROSS_PACKAGES)

$(VENV)/.with-%: requirements/%.txt $(VENV)/.installed
	$(INSTALL) --requirement $<
	touch $@

# Wick goes in as its metadata and a path to python/, where `build` puts the extension.
$(VENV)/.installed: requirements/demo.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("Wick needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	@echo "Installing PyTorch into $(VENV); the first time, this takes a few minutes and 6 GB."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --requirement requirements/demo.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation . \
		-C wheel.cmake=false -C wheel.platlib=true -C wheel.exclude=/wick/
	echo $(CURDIR)/python >"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/wick.pth"
	touch $@
