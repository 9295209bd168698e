#!/usr/bin/env bash
# Runs compute-sanitizer's four tools over every kind of kernel, on cuda:0. It needs that program,
# kvx-conformance, kvx-gen and kvx-bench on PATH.
#
#   compute_sanitizer.sh TARGET LOG_FOLDER [TOOL...]
set -euo pipefail

target=${1:?give the target of the GPU, such as sm_90} logs=${2:?give a folder for the logs}
shift 2
(($#)) || set -- memcheck racecheck initcheck synccheck
mkdir -p "$logs"
suite=(kvx-conformance --device cuda:0 --target "$target" --gtest_filter='Smoke.*')
# No test launches the kernel that only reads.
bench=(kvx-bench "$logs/library" --device cuda:0 --workload 2x300 --steps 2 --rotate-mb 0)

# Runs a command into LOG_FOLDER/NAME.log, and says how it went.
logged() {
  local name=$1 status=0
  shift
  "$@" >"$logs/$name.log" 2>&1 || status=$?
  echo "$name: status $status after $SECONDS s; $(tail -n 1 "$logs/$name.log")"
  return $status
}

# Waits for all that were started, and fails if any did.
finish() {
  local job status=0
  for job in "${started[@]}"; do wait "$job" || status=1; done
  started=()
  return $status
}

# A plain run first compiles the libraries, on every core, so that no tool waits for the compiler.
started=()
shards=$(nproc)
for ((shard = 0; shard < shards; ++shard)); do
  GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard logged "plain.$shard" "${suite[@]}" &
  started+=($!)
done
logged generate kvx-gen --preset kivi --q-heads 4 --kv-heads 1 --head-dim 64 \
  --target "$target" -o "$logs/library" &
started+=($!)
finish

for tool in "$@"; do
  sanitizer=(compute-sanitizer --tool "$tool" --error-exitcode 99 --target-processes application-only)
  # A block has an mbarrier for each warp and stage, which is more than synccheck detects.
  [[ $tool != synccheck ]] || sanitizer+=(--num-cuda-barriers 256)
  # Kernels read whole words, tiles and rings, and ignore the slots that are still empty. initcheck
  # would report each such read, so those slots hold NaN instead, which the suite would notice.
  flags=()
  [[ $tool != initcheck ]] || flags=(--poison)
  logged "$tool" "${sanitizer[@]}" "${suite[@]}" "${flags[@]}" &
  started+=($!)
  logged "$tool.bench" "${sanitizer[@]}" --kernel-name kns=kvx_scan "${bench[@]}" &
  started+=($!)
done
finish
