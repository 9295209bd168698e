"""What a group of alike layers shares in one forward pass."""

from __future__ import annotations

from typing import Any

from vllm.v1.attention.backend import max_decode_query_len

import kvx
import kvx.torch
from kvx.vllm import _refusals
from kvx.vllm._base import BaseBuilder


class Batch:
    """The first layer of each pass plans, so that a CUDA graph holds the plan with the steps."""

    def __init__(self, attention: kvx.PagedAttention, common: Any) -> None:
        self._attention = attention
        self._query_start = common.query_start_loc[: common.num_reqs + 1]
        self._seq_lens = common.seq_lens[: common.num_reqs]
        self._rows, self._longest_step = common.num_actual_tokens, common.max_query_len
        self.block_table = common.block_table_tensor
        self.layers_served: set[object] = set()

    def planned_for(self, layer: object) -> kvx.PagedAttention:
        if layer in self.layers_served:  # another pass has begun
            self.layers_served.clear()
        if not self.layers_served:
            self._attention.plan(
                self._query_start, self._seq_lens, self._rows, longest_step=self._longest_step
            )
        self.layers_served.add(layer)
        return self._attention


class Builder(BaseBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl
        scheduler, longest = vllm_config.scheduler_config, max_decode_query_len(vllm_config)
        # A graph may be padded past the scheduler's limits, and a drafter adds rows of its own.
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        requests = max(scheduler.max_num_seqs, padded)
        self._attention = kvx.torch.PagedAttention(
            layer.library,
            device,
            layer=layer.number,
            max_requests=requests,
            max_rows=max(scheduler.max_num_batched_tokens, padded) + requests * longest,
            max_draft=longest - 1,
            has_null_block=True,  # Warm-up runs point every table at it, and it must stay zero.
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        if common_attn_metadata.causal is not True:
            raise _refusals.refusal("attention that is not causal")
        return Batch(self._attention, common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """The lengths have changed in place."""
        metadata.layers_served.clear()
