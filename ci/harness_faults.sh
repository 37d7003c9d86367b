#!/usr/bin/env bash
# Usage: ci/harness_faults.sh [ROUNDS [PYTEST FLAG...]]
# Runs the long form of the harness's tests of faults, limits and parsers: a fault at every point of a run,
# with ROUNDS seeds each.
set -euo pipefail
cd "$(dirname "$0")/.."

export FAULT_ROUNDS=${1:-3} OMP_NUM_THREADS=1
.venv/bin/pytest -rs harness/tests/{runner/test_run_faults,runner/test_run_limits,client/test_replies}.py "${@:2}"
