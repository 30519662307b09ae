# Each target builds the virtual environment that it needs. PYTHON must be 3.11 or newer.
# gpu-check alone builds nothing, and uses the torch that PYTHON has.
PYTHON ?= python3
PYTHON_3_10 ?= python3.10
PYTHON_3_11 ?= python3.11
PYTHON_3_13 ?= python3.13
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist worksteal
export OMP_NUM_THREADS = 1

# Most installed files are never imported, so Python compiles each on first use and keeps the result.
INSTALL = .venv/bin/pip install -q --no-compile -c requirements/tested.txt
unexport PYTHONDONTWRITEBYTECODE

VERSIONS = 2.1.1 2.5.1 2.13.0 newest
LIBRARY_TESTS = tests/core tests/command tests/planner tests/sandbox
QUICK_TESTS = tests/core
SIM_TESTS = --device sim -m "not same_on_any_device" tests/core tests/simulated/test_device.py
DEVICE ?= cuda

.PHONY: demo test test-quick test-sim gpu-check lint test-legacy test-versions
.SECONDARY:

demo: .venv/ready
	.venv/bin/python examples/demo.py

# torch cannot forget a device, so the simulated one gets a run of its own. Either run can fail the target.
test: .venv/ready .venv/engines/ready
	.venv/bin/python -m pytest $(PYTEST_ARGS); on_cpu=$$?; \
		.venv/bin/python -m pytest $(PYTEST_ARGS) $(SIM_TESTS) && exit $$on_cpu

test-sim: .venv/ready
	.venv/bin/python -m pytest $(PYTEST_ARGS) $(SIM_TESTS)

test-quick: .venv/ready
	.venv/bin/python -m pytest $(PYTEST_ARGS) $(QUICK_TESTS)

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --device $(DEVICE) $(if $(ONLY),--only $(ONLY))

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-legacy: .venv-legacy/ready
	.venv-legacy/bin/python -m pytest tests/legacy

test-versions: $(VERSIONS:%=test-torch-%)

test-torch-%: .venv-torch-%/ready
	.venv-torch-$*/bin/python -c "import sys, torch; print('torch', torch.__version__, 'on Python', sys.version)"
	.venv-torch-$*/bin/python -m pytest $(PYTEST_ARGS) $(LIBRARY_TESTS)

# torchvision does not import beside every build of torch, and would then break transformers. So it and
# timm stay in a folder that only timm's test looks in.
.venv/ready: pyproject.toml requirements/tested.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) -e '.[test]'
	$(INSTALL) --no-deps --upgrade --target .venv/vision timm torchvision
	touch $@

# transformers, peft and accelerate import these wherever they see them, so they stay in a folder that only
# their own tests look in. DeepSpeed is built from source: that needs torch and the first line's packages.
.venv/engines/ready: .venv/ready
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) bitsandbytes opacus opt_einsum einops hjson msgpack ninja py-cpuinfo \
		megatron-core torch-remat
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu PYTHONPATH=$(CURDIR)/$(@D) \
		$(INSTALL) --no-deps --no-build-isolation --target $(@D) deepspeed fairscale
	rm -rf $(@D)/benchmarks $(@D)/examples  # These come with the packages, and would hide the project's own.
	touch $@

.venv-legacy/ready: pyproject.toml requirements/legacy.txt
	$(PYTHON_3_11) -m venv .venv-legacy
	.venv-legacy/bin/pip install -q -r requirements/legacy.txt -e .
	touch $@

python_2.1.1 = $(PYTHON_3_10)
python_newest = $(PYTHON_3_13)
torch_2.1.1 = torch==2.1.1 'numpy<2'
torch_newest = torch

.venv-torch-%/ready: pyproject.toml requirements/versions.txt
	$(or $(python_$*),$(PYTHON_3_11)) -m venv .venv-torch-$*
	.venv-torch-$*/bin/pip install -q $(or $(torch_$*),torch==$*) -r requirements/versions.txt -e .
	touch $@
