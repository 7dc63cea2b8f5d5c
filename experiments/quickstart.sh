#!/usr/bin/env bash
# Sets up .venv, trains 4 seeds at 2 learning rates, and writes report.html.
set -euo pipefail
cd "$(dirname "$0")/.."

bash .ci/setup
.venv/bin/jaxrl train --algo=ppo --env=CartpoleBalance --steps=300000 --num_seeds=4 \
  --sweep=learning_rate=3e-4,1e-3 --eval_every=50000 --workdir=runs/quickstart
.venv/bin/jaxrl report runs/quickstart --out=report.html
