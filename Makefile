# Each target but gpu installs what it needs into .venv. All run feedline from this checkout.
# ARGS goes to the command: make test ARGS=tests/samplers, make bench ARGS=race.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
export PYTHONPATH := $(CURDIR)
# Only the modules in use get compiled, and once each.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/train_torch.py $(ARGS)

# These fork all the time, which is slow in a process that has imported every framework.
FORKING := tests/autotune tests/loader tests/report tests/transport tests/workers
PYTEST := $(BIN)/python -m pytest -n 2

test: $(VENV)/.dev $(VENV)/.pyarrow19
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) $(FORKING); status=$$?; $(PYTEST) $(addprefix --ignore=,$(FORKING)) && exit $$status
endif

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# This writes the manual to build/site. A broken link fails it.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m bench.publish $(ARGS)

# This installs nothing, and uses $(PYTHON) as it is. Its three time limits add up to under eight
# minutes. Each step runs even if an earlier one fails, since time on a GPU is scarce.
GPU_PYTEST := $(PYTHON) -m pytest -v -rs -p no:cacheprovider --noconftest -o faulthandler_timeout=45

gpu: export PYTHONUNBUFFERED := 1
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
		{ echo "No GPU found: make gpu needs a $(PYTHON) whose torch sees a CUDA device."; exit 1; }
	@status=0; \
	timeout -k 5 150 $(GPU_PYTEST) tests/gpu || status=1; \
	timeout -k 5 80 $(GPU_PYTEST) tests/gpu/with_jax.py || status=1; \
	timeout -k 5 200 $(PYTHON) -m bench.gpu $(ARGS) || status=1; \
	exit $$status

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: | $(BIN)/pip
	$(INSTALL) $(shell grep '^torch==' requirements-dev.txt) scikit-learn \
		cloudpickle numpy psutil threadpoolctl tqdm
	touch $@

$(VENV)/.dev: requirements-dev.txt | $(BIN)/pip
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The tools need Python 3.11 or newer: remove $(VENV) and set PYTHON."; exit 1; }
	$(INSTALL) -r requirements-dev.txt
	touch $@

$(VENV)/.docs: requirements-docs.txt | $(BIN)/pip
	$(INSTALL) -r requirements-docs.txt
	touch $@

# Paimon needs an older pyarrow, so its tests put this folder first on their path.
$(VENV)/.pyarrow19: requirements-pyarrow19.txt | $(BIN)/pip
	rm -rf $(VENV)/pyarrow19
	$(INSTALL) --no-warn-conflicts --target $(VENV)/pyarrow19 -r requirements-pyarrow19.txt
	touch $@

$(VENV)/.bench: bench/requirements.txt $(VENV)/.dev
	$(INSTALL) -r requirements-dev.txt -r bench/requirements.txt
	touch $@
