# Every target does its own set-up: system packages, the Python environment, and the build.

# A Python whose PyTorch (2.10 or newer) to build against, instead of installing one.
TORCH_PYTHON ?=
# cu130, cu126 or cpu, instead of the build that suits the cards.
TORCH_BUILD ?=
CMAKE_FLAGS ?=
BENCH_FLAGS ?=
CHECK_FLAGS ?=
# The version of Python on the machine that `make gpu-kit` packs for.
KIT_PYTHON ?= 3.12
FUZZ_SECONDS ?= 600
JOBS ?= $(shell nproc)

PYTHON := .venv/bin/python
FASHION := /usr/share/datasets/fashion-mnist

# $(call set_up,PURPOSE)
define set_up
	@tools/install-packages.sh $(1)
	@python3 tools/set_up_python.py $(1) --torch-python '$(TORCH_PYTHON)' --build '$(TORCH_BUILD)'
endef

.PHONY: build wheel demo test test-slurm test-slow sanitize fuzz lint format bench gpu-kit gpu-check clean
.NOTPARALLEL:

build:
	$(call set_up,build)
	cmake --preset release --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS)

wheel: build
	$(call set_up,wheel)
	rm -rf build/wheel
	$(PYTHON) -m pip wheel --no-deps --wheel-dir build/wheel/linked \
	  --config-settings=cmake.define.ABREAST_PREBUILT=$(CURDIR)/build .
	$(PYTHON) tools/wheel_bundle.py build/wheel/linked/*.whl build/wheel

demo:
	$(call set_up,programs)
	cmake --preset release --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS) --target abreast abreast-worker
	@tools/install-packages.sh demo
	build/bin/abreast train examples/fashion-gru.json --out build/demo --overwrite \
	  --epochs 3 --batch-size 256 \
	  --x $(FASHION)/train-images-idx3-ubyte.gz --y $(FASHION)/train-labels-idx1-ubyte.gz \
	  --val-x $(FASHION)/t10k-images-idx3-ubyte.gz --val-y $(FASHION)/t10k-labels-idx1-ubyte.gz

test:
	$(call set_up,test)
	cmake --preset dev --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS)
	ctest --test-dir build --parallel $(JOBS) --output-on-failure

test-slurm: build
	$(call set_up,test)
	@tools/install-packages.sh slurm
	$(PYTHON) -m pytest tests/agent/cluster/test_slurm.py

test-slow: build
	$(call set_up,bench)
	ABREAST_SLOW=1 $(PYTHON) -m pytest tests/frontends/keras/test_applications.py \
	  tests/frontends/keras/test_formats.py tests/python/test_tensorflow.py \
	  tests/recipes/test_recipes.py tests/runtime/sharding/test_operators.py \
	  tests/runtime/sharding/test_pooled_memory.py tests/tools/test_packages.py

sanitize:
	$(call set_up,test)
	tools/sanitize.sh address $(JOBS)
	tools/sanitize.sh thread $(JOBS)

fuzz:
	$(call set_up,test)
	@tools/install-packages.sh fuzz
	tools/fuzz.sh $(FUZZ_SECONDS) $(JOBS)

lint:
	$(call set_up,lint)
	cmake --preset dev --log-level=WARNING $(CMAKE_FLAGS)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	$(PYTHON) tools/check_folders.py src
	$(PYTHON) tools/lint_cpp.py --jobs $(JOBS)

format:
	$(call set_up,lint)
	$(PYTHON) -m ruff format
	$(PYTHON) tools/lint_cpp.py --reformat

bench:
	$(call set_up,bench)
	cmake --preset dev --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS) --target wheel-contents faulty-abreast time-planner time-all-reduce
	$(PYTHON) -m bench $(BENCH_FLAGS)

gpu-kit:
	$(call set_up,test)
	cmake --preset dev --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS)
	PYTHONPATH=tools $(PYTHON) -m gpu_check.kit --python-version $(KIT_PYTHON) --fashion $(FASHION)

gpu-check:
	PYTHONPATH=tools $(or $(TORCH_PYTHON),python3) -m gpu_check --jobs $(JOBS) $(CHECK_FLAGS) \
	  $(addprefix --cmake-flag=,$(CMAKE_FLAGS)) $(addprefix --bench-flag=,$(BENCH_FLAGS))

clean:
	rm -rf build
