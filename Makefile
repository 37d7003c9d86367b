PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of interpreters, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart lint quick test test-engine-and-harness test-kernels

install: .venv/installed

quickstart: install
	$(BIN)/bench run suites/quickstart.json

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/installed-dev
	$(MAKE) -j -O test-engine-and-harness test-kernels MARKS="not slow and not clock"

test: .venv/installed-dev
	$(MAKE) -j -O lint test-engine-and-harness test-kernels MARKS="not clock"
	$(PYTEST) $(DEALT) -m clock harness/tests

PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --durations=10
# Two workers take the groups of conftest.py in turn, so both cores are busy until the end.
DEALT = -n 2 --dist loadgroup --no-loadscope-reorder

test-engine-and-harness: .venv/installed-dev
	$(PYTEST) $(DEALT) -m "$(MARKS)" engine/tests harness/tests

# Triton decides on import whether it interprets, so these have a process of their own.
test-kernels: .venv/installed-dev
	TRITON_INTERPRET=$$($(BIN)/python -c "import torch; print(int(not torch.cuda.is_available()))") \
		$(PYTEST) -m "$(MARKS)" kernels/tests

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch .venv/installed $@
