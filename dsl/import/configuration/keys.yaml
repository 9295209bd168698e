# The keys of a KVCacheX config.yaml, for dsl/import/settings.cpp. docs/kvcachex.md explains them.
#
#   type        flag, integer, number or text; with `list`, any number of them
#   shipped     the value where a file gives none
#   range       the least and the greatest; or `one_of`
#   nearest     the values that kvx has: another becomes the closest, with a warning
#   idle        why the key never has an effect
#   idle_if     it has none if all the settings of any one entry hold
#   follows     nor if this earlier key has none

runtime:
  seed: {type: integer, shipped: 7, range: [0, 4294967295]}
  device: {type: text, shipped: auto}
  dtype: {type: text, shipped: auto, one_of: [auto, float32, fp32, float16, fp16, bfloat16, bf16]}
  torch_compile: {type: flag, shipped: false, idle: every mode is timed in eager PyTorch}
  profile_cuda: {type: flag, shipped: true, idle: a step's time always includes the device's}

model:
  name: {type: text, shipped: distilgpt2}
  revision: {type: text, shipped: main}
  trust_remote_code: {type: flag, shipped: false, idle: a model's own code is never run}
  max_new_tokens: {type: integer, shipped: 24, range: &length [1, 1048576]}
  use_attention_outputs: {type: flag, shipped: true, idle: scores come from the kernels}
  attention_implementation: {type: text, shipped: eager}
  smoke_model_name: {type: text, shipped: distilgpt2, idle: &unchosen model.name is the model}
  full_benchmark_model_name: {type: text, shipped: Qwen/Qwen2.5-0.5B-Instruct, idle: *unchosen}

workloads:
  long_context_targets: {type: integer, list: true, shipped: [2048, 4096, 8192], range: *length}
  synthetic_prompt_tokens: {type: integer, shipped: 1536, range: *length}
  streaming_chunk_tokens: {type: integer, shipped: 128, range: *length}
  streaming_steps: {type: integer, shipped: 8, range: *length}
  multi_turn_turns: {type: integer, shipped: 6, range: *length}
  benchmark_prompts_path: {type: text, shipped: benchmark/data/real_prompts.json}

benchmark:
  modes:
    type: text
    list: true
    shipped: &modes [no_cache, standard_cache, kvcachex]
    one_of: *modes
  repetitions: {type: integer, shipped: 1, range: [1, 1000]}
  warmup_runs: {type: integer, shipped: 1, range: [0, 1000]}
  teacher_forced_accuracy: {type: flag, shipped: true}
  greedy_similarity: {type: flag, shipped: true}

compression:
  enabled: {type: flag, shipped: true}
  method:
    type: text
    shipped: quantization
    one_of: [quantization, low_rank, clustering, hybrid]
    idle_if: [{compression.enabled: false}]
  quantization_bits:
    type: integer
    shipped: 8
    one_of: [4, 8]
    follows: compression.method
    idle_if: [{compression.method: low_rank}, {compression.method: clustering}]
  asymmetric_kv_quantization: {type: flag, shipped: false, follows: compression.quantization_bits}
  key_quantization_scheme: &scheme
    type: text
    shipped: affine_per_channel
    one_of: [symmetric_per_head, affine_per_channel, affine_per_token]
    follows: compression.quantization_bits
    idle_if: [{compression.asymmetric_kv_quantization: false}]
  value_quantization_scheme: {<<: *scheme, shipped: affine_per_token}
  segmented_prefix_enabled: {type: flag, shipped: true, follows: compression.quantization_bits}
  segment_tail_tokens:
    type: integer
    shipped: 96
    range: [0, 4096]
    follows: compression.quantization_bits
    idle_if: [{compression.segmented_prefix_enabled: false}]
  segment_flush_tokens:
    type: integer
    shipped: 48
    range: *length
    nearest: [16, 32, 48, 64, 80, 96, 112, 128]
    follows: compression.quantization_bits
    idle_if:
      - compression.asymmetric_kv_quantization: true
        compression.key_quantization_scheme: affine_per_token
        compression.value_quantization_scheme: affine_per_token
  low_rank_ratio:
    type: number
    shipped: 0.5
    range: &share [0.001, 1]
    follows: compression.method
    idle_if:
      - compression.method: quantization
      - compression.method: clustering
      - compression.method: hybrid
  min_seq_for_low_rank:
    {type: integer, shipped: 256, range: &count [0, 1048576], follows: compression.low_rank_ratio}
  cluster_ratio:
    type: number
    shipped: 0.45
    range: *share
    follows: compression.method
    idle_if: [{compression.method: quantization}, {compression.method: low_rank}]
  cluster_prefix_fraction:
    {type: number, shipped: 0.7, range: &ratio [0, 1], follows: compression.cluster_ratio}
  min_seq_for_clustering:
    {type: integer, shipped: 256, range: *count, follows: compression.cluster_ratio}
  materialization_cache_enabled:
    {type: flag, shipped: false, idle: &packed kvx attends on the codes and decodes no copy}
  materialization_chunk_cache_size: {type: integer, shipped: 128, range: *count, idle: *packed}
  materialization_prefix_cache_size: {type: integer, shipped: 16, range: *count, idle: *packed}

eviction:
  enabled: {type: flag, shipped: true}
  prefill_head_aware_eviction: &when
    {type: flag, shipped: true, idle_if: [{eviction.enabled: false}]}
  dynamic_decode_pruning: *when
  recent_tokens_to_keep:
    type: integer
    shipped: 128
    range: *count
    idle_if:
      - eviction.enabled: false
      - {eviction.prefill_head_aware_eviction: false, eviction.dynamic_decode_pruning: false}
  pin_first_tokens:
    {type: integer, shipped: 16, range: *count, follows: &evicts eviction.recent_tokens_to_keep}
  min_tokens_to_keep: {type: integer, shipped: 128, range: *count, follows: *evicts}
  prefill_observation_window: {type: integer, shipped: 64, range: *count, follows: *evicts}
  recency_weight: {type: number, shipped: 0.2, range: &weight [0, 1000], follows: *evicts}
  semantic_weight: {type: number, shipped: 0.35, range: *weight, follows: *evicts}
  semantic_model_path:
    type: text
    shipped: models/token_importance_model.pkl
    follows: *evicts
    idle_if: [{eviction.semantic_weight: 0}]
  train_if_missing: {type: flag, shipped: true, follows: eviction.semantic_model_path}
  target_keep_ratio: {type: number, shipped: 0.7, range: *share, follows: *evicts}
  head_score_weight:
    type: number
    shipped: 0.65
    range: *weight
    follows: *evicts
    idle_if: [{eviction.prefill_head_aware_eviction: false}]
  head_support_weight:
    {type: number, shipped: 0.35, range: *weight, follows: eviction.head_score_weight}
  decode_prune_margin:
    type: integer
    shipped: 64
    range: *count
    follows: *evicts
    idle_if: [{eviction.dynamic_decode_pruning: false}]
  attention_threshold:
    {type: number, shipped: 0.002, range: *ratio, follows: &prunes eviction.decode_prune_margin}
  attention_weight: {type: number, shipped: 0.45, range: *weight, follows: *prunes}

scheduler:
  max_cache_tokens: {type: integer, shipped: 384, range: *count, follows: *evicts}
  base_cache_tokens: &budget
    type: integer
    shipped: 384
    range: *length
    follows: *evicts
    idle_if: &unbudgeted [{scheduler.max_cache_tokens: 0}]
  min_cache_tokens: {<<: *budget, shipped: 128}
  adaptive_window: {type: flag, shipped: true, follows: *prunes, idle_if: *unbudgeted}
  pressure_latency_ms:
    type: number
    shipped: 40.0
    range: [0, 1.0e+12]
    follows: scheduler.adaptive_window
    idle_if: [{scheduler.adaptive_window: false}]
  pressure_memory_utilization:
    type: number
    shipped: 0.8
    range: *share
    follows: &adapts scheduler.pressure_latency_ms
    idle_if: [{edge.simulate_edge: false}]
  grow_factor: {type: number, shipped: 1.2, range: [1, 1000], follows: *adapts}
  shrink_factor: {type: number, shipped: 0.8, range: *share, follows: *adapts}
  attention_probe_interval: {type: integer, shipped: 12, range: *length, follows: *prunes}
  compression_interval:
    type: integer
    shipped: 1
    range: *length
    follows: compression.method
    idle_if: [{compression.method: quantization}]

monitor:
  attention_decay: {type: number, shipped: 0.92, range: *share, follows: *prunes}
  accuracy_warning_nll:
    type: number
    shipped: 2.5
    range: [0, 1000]
    idle_if: [{benchmark.teacher_forced_accuracy: false}]
  token_agreement_warning:
    type: number
    shipped: 0.8
    range: *ratio
    idle_if: [{benchmark.greedy_similarity: false, benchmark.teacher_forced_accuracy: false}]

edge:
  simulate_edge: {type: flag, shipped: true}
  max_memory_bytes:
    type: integer
    shipped: 4294967296
    range: [1, 1125899906842624]
    idle_if: [{edge.simulate_edge: false}]

outputs:
  metrics_csv: {type: text, shipped: results/metrics.csv}
  experiment_logs: {type: text, shipped: results/experiment_logs.json}
  bottleneck_report: {type: text, shipped: analysis/bottleneck_report.md}
  failure_report: {type: text, shipped: analysis/failure_cases.md}
  dashboard_html: {type: text, shipped: dashboard/kvcachex_dashboard.html}
