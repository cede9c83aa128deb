# Each target does its own set-up: system packages, a virtual environment in .venv, and a build in build/.
#   make demo [MODEL=x.onnx]   compile a model, run it, compare the bits of different builds, and check it
#   make test                  the C++ tests and the quick Python tests
#   make test-full             also large and downloaded models, Ray, installation, and the maths on every float
#   make wheel                 a manylinux wheel in dist/, with isobit-exec, libisobit.so and its headers
#   make test-aarch64          build for aarch64, and check its bits under qemu
#   make sanitize              the C++ tests under ASan and UBSan, and under TSan
#   make fuzz READER=onnx      libFuzzer on the onnx, mxnet or engine reader, for FUZZ_SECONDS
#   make lint                  clang-format, clang-tidy, ruff and mypy; `make format` applies the formatters

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
DIST ?= dist
JOBS ?= $(shell nproc)
CLANG ?= clang++-19
READER ?= onnx
FUZZ_SECONDS ?= 1200

bin := $(abspath $(VENV))/bin
python_path := $(shell command -v $(PYTHON) || echo /usr/bin/python3)
export PYTHONPATH := $(CURDIR)/python:$(CURDIR)
export ISOBIT_BUILD := $(BUILD)

# Debian's own Python comes without its headers and without venv.
system_packages := g++ libcli11-dev libfmt-dev libprotozero-dev libutfcpp-dev libxxhash-dev nlohmann-json3-dev \
                   $(if $(filter /usr/bin/% /bin/%,$(python_path)),python3-dev python3-venv)
configure := $(bin)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(bin)/ninja \
             -DISOBIT_PYTHON=ON -DPython_EXECUTABLE=$(bin)/python $(CMAKE_ARGS)
configure_clang := $(bin)/cmake -S . -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(bin)/ninja \
                   -DCMAKE_CXX_COMPILER=$(CLANG) -DISOBIT_TESTS=ON -DISOBIT_NATIVE=OFF
pytest := $(bin)/pytest --numprocesses $(JOBS) $(PYTEST_ARGS)
cpp_files = $(shell find examples include kernels python src tests tools -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')

.PHONY: demo test test-full wheel test-aarch64 sanitize fuzz lint format clean system-packages clang-packages configure-tests build-tests
.NOTPARALLEL:

demo: $(VENV)/has-build $(if $(shell command -v nvidia-smi),$(VENV)/has-nvrtc)
	$(configure)
	$(bin)/ninja -C $(BUILD) -j $(JOBS) _core
	@$(bin)/python examples/demo.py $(if $(MODEL),"$(MODEL)")

test: build-tests
	$(bin)/ctest --test-dir $(BUILD) --output-on-failure
	$(pytest)

test-full: test $(VENV)/has-peers $(VENV)/has-ray $(VENV)/has-browser
	@tools/install-system-packages chromium
	$(pytest) -m full
	$(BUILD)/tests/cpp/isobit_tests --gtest_filter='DISABLED_*' --gtest_also_run_disabled_tests

# auditwheel gives it the oldest manylinux tag that this system's C and C++ runtimes allow.
wheel: $(VENV)/has-wheel
	rm -rf $(BUILD)/wheel/plain
	PYTHONPATH= $(bin)/python -m build --wheel --outdir $(BUILD)/wheel/plain -C build-dir=$(BUILD)/wheel/cmake
	PATH="$(bin):$$PATH" auditwheel repair --wheel-dir $(DIST) $(BUILD)/wheel/plain/*.whl

# Without optimisation, since compiling takes far longer than these tests do.
sanitize: $(VENV)/has-build clang-packages
	set -e; for kind in address,undefined thread; do \
	  folder=$(BUILD)/$${kind%,*}; \
	  $(configure_clang) -B $$folder -DCMAKE_BUILD_TYPE=None -DISOBIT_SANITIZE=$$kind; \
	  $(bin)/ninja -C $$folder -j $(JOBS) isobit_tests; \
	  $$folder/tests/cpp/isobit_tests --gtest_brief=1; \
	done

fuzz: build-tests clang-packages
	$(configure_clang) -B $(BUILD)/fuzz -DISOBIT_SANITIZE=address,undefined -DISOBIT_FUZZ=ON
	$(bin)/ninja -C $(BUILD)/fuzz -j $(JOBS) $(READER)_fuzzer
	$(bin)/python tests/fuzz/seeds.py $(READER) $(BUILD)/fuzz/$(READER)
	cd $(BUILD)/fuzz && tests/fuzz/$(READER)_fuzzer $(READER) -max_len=4096 -timeout=25 -max_total_time=$(FUZZ_SECONDS)

test-aarch64: configure-tests $(VENV)/has-test
	@tools/install-system-packages g++-aarch64-linux-gnu qemu-user
	$(bin)/ninja -C $(BUILD) -j $(JOBS) _core
	$(bin)/cmake -S . -B $(BUILD)-aarch64 -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(bin)/ninja \
	    --toolchain cmake/aarch64.cmake -DISOBIT_NATIVE=OFF
	$(bin)/ninja -C $(BUILD)-aarch64 -j $(JOBS) isobit_replay
	$(bin)/python tests/python/support/replay_digests.py \
	    qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)-aarch64/tests/replay/isobit_replay

lint: configure-tests $(VENV)/has-lint
	$(bin)/ruff format --check
	$(bin)/ruff check
	$(bin)/mypy
	@$(bin)/clang-format --dry-run --Werror $(cpp_files)
	$(bin)/python $(bin)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p $(BUILD) \
	    -clang-tidy-binary $(bin)/clang-tidy '^$(CURDIR)/(examples|kernels|python|src|tests|tools)/'

format: $(VENV)/has-lint
	$(bin)/ruff format
	@$(bin)/clang-format -i $(cpp_files)

clean:
	rm -rf $(BUILD) $(BUILD)-aarch64 $(VENV) python/isobit/*.so

build-tests: configure-tests $(VENV)/has-test
	$(bin)/ninja -C $(BUILD) -j $(JOBS)

configure-tests: $(VENV)/has-build
	@tools/install-system-packages libgtest-dev
	$(configure) -DISOBIT_TESTS=ON

clang-packages:
	@tools/install-system-packages libgtest-dev $(if $(filter clang++-19,$(CLANG)),clang-19 libclang-rt-19-dev llvm-19)

system-packages:
	@tools/install-system-packages $(system_packages)

$(VENV)/has-pip: | system-packages
	$(PYTHON) -m venv $(VENV)
	$(bin)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/has-%: pyproject.toml $(VENV)/has-pip
	@echo "Installing the dependency group '$*' of pyproject.toml into $(VENV)"
	$(bin)/pip install --no-compile --progress-bar off --group $* > $(VENV)/$*.log
	@grep '^Successfully installed' $(VENV)/$*.log || true
	@touch $@
