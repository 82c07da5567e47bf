#!/usr/bin/env bash
# Runs the CUDA tests and the CUDA benchmarks within 8 minutes, with no network.
#
#     bash benchmarks/cuda.sh [CORPORA [OUTPUT_DIRECTORY]]
#
# Without CORPORA, which must hold 20ng and imdb, it measures generated documents only.
set -u
corpora=${1:+$(realpath "$1")}
output_directory=$(realpath -m "${2:-results}")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
status=0

# Every stage ends by the common deadline.
run_stage() {
    local remaining=$((470 - SECONDS))
    ((remaining > 0)) && timeout -k 5 $remaining "$python" -m "$@" || status=1
}

# Without a GPU the tests would all be skipped, and seem to pass.
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")' || exit

# An empty Triton cache makes the first end-to-end run include compilation.
TRITON_CACHE_DIR=$(mktemp -d)
export TRITON_CACHE_DIR
trap 'rm -rf "$TRITON_CACHE_DIR"' EXIT
options=(--device cuda --out "$output_directory" --redo)
[ -z "$corpora" ] || run_stage benchmarks.end_to_end "$corpora" "${options[@]}"
OMP_NUM_THREADS=2 run_stage pytest -q -n 8 -m "cuda and not hub"
run_stage benchmarks.epoch "${options[@]}" --networks passage --workers 8 --steps 40 --cases 32x128 8x2048 2x32768
[ -z "$corpora" ] || run_stage benchmarks.epoch "$corpora" "${options[@]}" --workers 8 --steps 352 --cases 20ng
exit $status
