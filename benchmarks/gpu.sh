#!/usr/bin/env bash
# On a machine with a GPU: the quick tests, then the benchmarks beside their peers.
# Name steps to run only those:  bash benchmarks/gpu.sh [tests] [pymc] [large] [torch]
set -uo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # Several processes share the card.
python -c 'import jax; print(jax.devices("gpu")[0].device_kind, "with jax", jax.__version__)' || exit

status=0
for step in ${*:-tests pymc large torch}; do
    case $step in
        tests) python -m pytest -q -n auto --maxprocesses 14 ;;
        pymc) python benchmarks/pymc_models.py sampler call --no-numba && python benchmarks/catalogue.py refit ;;
        large) python benchmarks/effective_draws.py large --peers default stock-gpu jaxlinker-cpu --seconds 1800 ;;
        torch) python benchmarks/torch_models.py --device cuda --random-weights ;;
        *) echo "unknown step: $step" >&2; false ;;
    esac || status=1
done
exit $status
