PYTHON ?= python3
BIN := .venv/bin
# Leave it empty to get the newest release of everything, as `pip install` gives a user.
PINS ?= -c constraints.txt
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of interpreters, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart lint pages docs quick test test-gpu test-nightly test-engine-and-harness test-kernels

install: .venv/installed

quickstart: install
	$(BIN)/bench run suites/quickstart.json

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pages: .venv/installed-dev
	$(BIN)/python -m ci.docs

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

quick: .venv/installed-dev
	$(MAKE) -j -O test-engine-and-harness test-kernels MARKS="not slow and not clock and not nightly"

test: .venv/installed-dev
	$(MAKE) -j -O lint docs test-engine-and-harness test-kernels MARKS="not clock and not nightly"
	$(PYTEST) $(SHARDED) -m "clock and not nightly" harness/tests

test-nightly: .venv/installed-dev
	$(PYTEST) --timeout 3600 -m nightly engine/tests harness/tests
	PYTEST_TIMEOUT=3600 $(MAKE) test-kernels MARKS=nightly

# It installs nothing and needs no network. Most of its time is compiling, so every core takes part.
test-gpu: TEST_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	@$(TEST_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a GPU')"
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 PYTHONPATH=engine:kernels:harness:$$PYTHONPATH $(TEST_PYTHON) -m pytest -q \
		--durations=10 -n auto --maxprocesses 12 --dist worksteal -m gpu $$(grep -rl --include='test_*.py' -E 'mark\.gpu|on_gpu=' */tests)

PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --durations=10
# Two workers take the groups of conftest.py in turn, so both cores are busy until the end.
SHARDED = -n 2 --dist loadgroup --no-loadscope-reorder

test-engine-and-harness: .venv/installed-dev
	$(PYTEST) $(SHARDED) -m "$(MARKS)" engine/tests harness/tests

# Triton decides on import whether it interprets, so these have a process of their own.
test-kernels: .venv/installed-dev
	TRITON_INTERPRET=$$($(BIN)/python -c "import torch; print(int(not torch.cuda.is_available()))") \
		$(PYTEST) -m "$(MARKS)" kernels/tests

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(PINS) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile $(PINS) -e ".[dev]"
	touch .venv/installed $@
