#!/usr/bin/env bash
# Lints and type-checks the benchmarks. The tools are installed under DIRECTORY.
set -euo pipefail

sources=("$(dirname "$0")"/{targets,suite})
tools=${1:?usage: lint.sh DIRECTORY}/ruff-0.17.5-mypy-1.18.2
[ -d "$tools" ] || python3 -m pip install --quiet --target "$tools" ruff==0.17.5 mypy==1.18.2
"$tools/bin/ruff" check --no-cache "${sources[@]}"
"$tools/bin/ruff" format --no-cache --check "${sources[@]}"
PYTHONPATH=$tools python3 -m mypy --strict --cache-dir /dev/null "${sources[@]}"
