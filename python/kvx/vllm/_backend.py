"""The backend that vLLM chooses, and what it makes of each attention layer."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl, AttentionType, MultipleOf

import kvx
from kvx._engine_scheme import Scheme
from kvx.vllm import _refusals
from kvx.vllm._base import BaseBackend, in_bytes
from kvx.vllm._batch import Batch, Builder
from kvx.vllm._library import Geometry, library_for
from kvx.vllm._tail import Tail


class Backend(BaseBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return Layer

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: object,
    ) -> str | None:
        """vLLM refuses these itself, and adds this advice to its message."""
        if not cls.supports_dtype(dtype):
            return "pass --dtype bfloat16"
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            return _refusals.advice_on_cache_type(dtype)
        if use_mm_prefix:
            return "kvx attends only causally, so pass --language-model-only to serve text"
        return None


@functools.cache
def _backend_for(library: kvx.Library, layout: kvx.PagedLayout) -> type:
    """vLLM asks a backend's class for its sizes, and groups layers by that class's name."""

    class Compiled(Backend):
        @staticmethod
        def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
            return [MultipleOf(layout.unit_tokens)]

        @classmethod
        def customize_spec(cls, spec: Any) -> Any:
            return in_bytes(spec, layout.unit_bytes // layout.unit_tokens)

    Compiled.__name__ = "KVX"
    Compiled.__qualname__ = f"Backend[{library.path.name}, {layout.layer_class}]"
    return Compiled


class Layer(AttentionImpl):
    """One attention layer's implementation."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        self._config = get_current_vllm_config()
        _refusals.check_engine(self._config)
        self._scheme = Scheme.asked_for(self._config.additional_config)
        if alibi_slopes is not None:
            raise _refusals.refusal("ALiBi")
        if attn_type != AttentionType.DECODER:
            raise _refusals.refusal(f"{attn_type} attention")
        if given := [name for name, value in others.items() if value is not None]:
            raise _refusals.refusal(f"attention with {', '.join(given)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._softcap = logits_soft_cap or None
        self._learned_sinks = sinks
        self._sinks: torch.Tensor | None = None
        self.library: kvx.Library | None = None
        # The layers that read one cache, in their order. The first owns it.
        self._readers = [self]
        self._step_rows: tuple[torch.Tensor, torch.Tensor] | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The first call at which the layer has a name. It comes again with new weights."""
        if self.library is None:
            layers = self._config.compilation_config.static_forward_context
            self._attach(
                next(each for each in layers.values() if getattr(each, "impl", None) is self)
            )
        if self._learned_sinks is not None:
            sinks = self._learned_sinks.detach().to(torch.float32, copy=True)
            # In place if it can be, since graphs hold the address.
            self._sinks = sinks if self._sinks is None else self._sinks.copy_(sinks)

    def _attach(self, layer: Any) -> None:
        config = self._config
        _refusals.check_layer(layer, Backend)
        self._geometry = geometry = Geometry(
            q_heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_size,
            value_dim=layer.head_size_v,
            dtype=layer.dtype,
            scale=self.scale,
            sliding_window=layer.sliding_window,
            chunk=getattr(layer, "attention_chunk_size", None),
            softcap=self._softcap,
            sinks=self._learned_sinks is not None,
        )
        if layer.kv_sharing_target_layer_name is not None:
            layers = config.compilation_config.static_forward_context
            self._share(layer, layers[layer.kv_sharing_target_layer_name])
            return
        count = config.model_config.get_total_num_hidden_layers()
        self.library = library_for(self._scheme, geometry, count, config.device_config.device)
        # A drafter's layers may be numbered after the model's, and then take the last one's layout.
        numbers = re.findall(r"\.(\d+)\.", f".{layer.layer_name}.")
        self.number = min(int(numbers[0]) if numbers else 0, count - 1)
        layout = self.library.paged_layout(self.number)
        _refusals.check_blocks(config.cache_config, layout)
        layer.attn_backend = _backend_for(self.library, layout)

        self._tail_name = f"{layer.layer_name}.kvx_tail"
        self._tail = Tail(layer, layout) if layout.tail_tokens else None
        if self._tail is not None:
            config.compilation_config.static_forward_context[self._tail_name] = self._tail

    def _share(self, layer: Any, target: Any) -> None:
        owner = target.impl
        # A drafter's layer would run in a pass of its own, without the owner's keys and values.
        stacks = {re.sub(r"\.\d+\.", ".", each.layer_name) for each in (layer, target)}
        if len(stacks) > 1 or getattr(owner, "_geometry", None) != self._geometry:
            raise _refusals.refusal(f"{layer.layer_name} reading the cache of an unlike layer")
        self.library, self.number = owner.library, owner.number
        self._tail, self._tail_name = owner._tail, owner._tail_name
        layer.attn_backend = target.attn_backend
        self._readers = owner._readers
        self._readers.append(self)

    def do_kv_cache_update(self, *arguments: Any) -> None:
        raise _refusals.refusal("drafters that fill their cache without attending, such as DFlash")

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a run that only measures memory
            return output.zero_()
        pool = kvx.Pool(_by_head(kv_cache), attn_metadata.block_table)
        if self._tail is not None:
            tail_table = get_forward_context().attn_metadata[self._tail_name]
            pool = pool._replace(tail=_by_head(self._tail.kv_cache), tail_table=tail_table)
        owner, last = self._readers[0], self is self._readers[-1]
        if self is not owner:
            assert owner._step_rows is not None
            key, value = owner._step_rows
        # Copies, since a piecewise graph reuses the memory of the owner's.
        if self is owner or last:
            owner._step_rows = None if last else (key.clone(), value.clone())
        turn = {"first": self is owner, "last": last}
        attention = attn_metadata.planned_for(self)
        attention.step(self.number, pool, query, key, value, out=output, sinks=self._sinks, **turn)
        return output


def _by_head(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(cache.shape[0], cache.shape[1], -1)
