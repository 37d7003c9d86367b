#!/usr/bin/env bash
# Installs paceline as a user would, into a new environment outside the checkout, and runs the quickstart there.
#
#   ci/check_install.sh wheel|git|FILE.whl [options of `bench run`]
#
# `wheel` builds the working tree's tracked files; `git` installs the last commit from a git URL;
# a wheel's path installs that file.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
form=${1:-}
if [[ $form == *.whl && -f $form ]]; then
  form=$(realpath "$form")
elif [[ $form != wheel && $form != git ]]; then
  echo "usage: $0 wheel|git|FILE.whl [options of bench run]" >&2
  exit 2
fi
shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export HF_HUB_DISABLE_TELEMETRY=1
"${PYTHON:-python3}" -m venv environment
export PATH=$scratch/environment/bin:$PATH

if [[ $form == wheel ]]; then
  # From a copy: setuptools would also ship what an earlier build left in the checkout's build/.
  mkdir source
  git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C source -x
  pip wheel -q --no-deps --wheel-dir dist ./source
  rm -r source
  python "$root/ci/check_wheel_size.py" dist
  package=$(echo dist/*.whl)
elif [[ $form == git ]]; then
  package=git+file://$root
else
  package=$form
fi
pip install -q -c "$root/constraints.txt" "$package"
pip check

paceline --version
bench run quickstart --strict "$@"
# The command that the message for each missing extra names.
pip install -q --dry-run -c "$root/constraints.txt" 'paceline[audio,notebooks,ray,s3,tensorizer,tracing,video]'
echo "paceline installs and runs from $form."
