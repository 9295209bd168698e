# A short KVCacheX benchmark: kvx-eval --config examples/kvcachex.yaml -o build/kvcachex
# A key that is left out has the value that KVCacheX ships with; see docs/kvcachex.md.
model:
  name: distilbert/distilgpt2
  max_new_tokens: 4

workloads:
  long_context_targets: [448]
  synthetic_prompt_tokens: 64
  streaming_chunk_tokens: 16
  streaming_steps: 3
  multi_turn_turns: 2

benchmark:
  warmup_runs: 0

compression:
  segment_tail_tokens: 32
  segment_flush_tokens: 16

eviction:
  recent_tokens_to_keep: 96

scheduler:
  base_cache_tokens: 192
  max_cache_tokens: 192
