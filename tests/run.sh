#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest: `-m slow` picks the slow tier.
set -euo pipefail
cd "$(dirname "$0")/.."

bash .ci/setup test
exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
