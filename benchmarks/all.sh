#!/usr/bin/env bash
# Take every figure of docs/performance.md, one benchmark at a time, on a machine that is idle.
#
#     bash benchmarks/all.sh CATALOGUE RESULTS [STEP...]
#
# CATALOGUE is a checkout of ricardoV94/pymc-model-catalogue, and each step writes a log to the
# folder RESULTS. It needs the extras `test-pymc` and `torch`, and `transformers`.
set -uo pipefail
catalogue=$(realpath "$1") results=$(realpath -m "$2")
chosen=" ${*:3} "
cd "$(dirname "$0")/.."
mkdir -p "$results"

# Every seventh, in alphabetical order, of the catalogue's models on which nothing was tuned. One
# of them, censored_data_imputed, has no valid starting point and is left out.
unseen=(
    BEST GLM_ordinal_regression_constrained ar2 dp_mix_old_faithful
    forecasting_structural_ar_trend_seasonal gp_marginal_matern52 longitudinal_coa_growth
    longitudinal_unconditional_mean ode_api_enzymatic_reaction
    reliability_bearing_cage_weibull_informative spline_cherry_blossoms_data_container
    sr16_gp_oceanic_tools
)
stepped=(
    coal_mining_unmarginalized sampling_compound_step sampler_stats_mixed
    smc_abc_gaussian smc_abc_lotka_volterra blackbox_external_likelihood_no_grad
)

status=0
step() {
    [[ $chosen == "  " || $chosen == *" $1 "* ]] || return 0
    local started=$SECONDS
    JAXLINKER_CACHE_DIR=$results/cache/$1 python "${@:2}" > "$results/$1.log" 2>&1 || status=1
    rm -rf "$results/cache"
    echo "$1: $((SECONDS - started)) s"
}

step posterior benchmarks/catalogue.py posterior "$catalogue" "${unseen[@]}" --seconds 60 \
    --json "$results/posterior.json"
step gradient benchmarks/catalogue.py gradient "$catalogue" "${unseen[@]}"
step refit benchmarks/catalogue.py refit
step audit benchmarks/catalogue.py audit "$catalogue" "${unseen[@]:0:3}"
step large benchmarks/effective_draws.py large --scale 0.1 \
    --only matches churn sales exam media volatility
step workflow benchmarks/workflow.py steps "$catalogue" BEST ar2 longitudinal_coa_growth \
    spline_cherry_blossoms_data_container sr16_gp_oceanic_tools
step workflow-lengths benchmarks/workflow.py lengths
step workflow-large benchmarks/workflow.py large
step stepped benchmarks/workflow.py discrete "$catalogue" "${stepped[@]}"
step stock benchmarks/pymc_models.py sampler call --json "$results/stock.json"
step stack-switch benchmarks/stack_switch.py
step inference benchmarks/torch_models.py --rounds 11 --skip memory
step inference-wider benchmarks/torch_models.py --rounds 11 --wider --skip memory
step memory benchmarks/torch_models.py --skip time torch.compile
step torch-audit benchmarks/torch_audit.py --random-weights --rounds 2
step restart benchmarks/torch_restart.py
step generation -m benchmarks.torch_generation --skip-compile --rounds 5
step shapes -m benchmarks.torch_generation --shapes --skip-compile
step training benchmarks/torch_training.py
step training-wider benchmarks/torch_training.py --wider --rounds 5 --skip-compile
step attention benchmarks/torch_attention.py --lengths 4096 --rounds 11
step sizes benchmarks/sizes.py call memory sentences
step overhead benchmarks/overhead.py
step chain benchmarks/scale.py chain
step draws benchmarks/draws.py
for plot in posterior:posterior stock:speed; do
    step "plot-${plot%:*}" benchmarks/plot.py "$results/${plot%:*}.json" "docs/images/${plot#*:}.png"
done
exit $status
