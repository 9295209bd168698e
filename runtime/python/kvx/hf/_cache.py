"""The cache that `generate` takes."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import transformers

import kvx
import kvx.torch
from kvx._compile import best_targets
from kvx.hf import _model, _routing
from kvx.hf._batch import Batch
from kvx.hf._layer import Forward, Layer


class Cache(transformers.Cache):
    """A compressed cache, to pass to `model` or its `generate` as `past_key_values`.

    `spec` and `overrides` are those of `kvx.compile`, or `spec` is a compiled library. Each layer
    is cached on its own GPU, or through Vulkan if it runs on the CPU, unless `device` names one
    device for all layers or one for each. `max_bytes` limits the pool on each.
    """

    _layer_type = Layer

    def __init__(
        self,
        model: torch.nn.Module,
        spec: str | os.PathLike[str] | kvx.Library = "kivi",
        *,
        device: str | Sequence[str] | None = None,
        max_drop: int = 32,
        max_bytes: int | None = None,
        **overrides: Any,
    ) -> None:
        inner = _model.unwrap(model)
        attentions = _model.attention_modules(inner)
        self._config = inner.config.get_text_config()
        self._rotary_switch = _model.rotary_switch(self._config)
        self._max_drop = max_drop
        homes = [_model.device_of(attention) for attention in attentions]
        devices = _devices(homes if device is None else device, len(attentions))
        self.library = _library(inner, spec, devices, overrides)

        caches, first = [], 0
        for name, run in itertools.groupby(devices, key=str):
            layers = range(first, first + len(list(run)))
            options = {"layers": layers, "max_drop": max_drop, "max_bytes": max_bytes}
            caches.append(kvx.torch.Cache(self.library, name, **options))
            first = layers.stop
        self._adopt(Batch(caches))
        for module in _model.containers(inner, attentions[0]):
            if _before_forward not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_before_forward, with_kwargs=True)
                module.register_forward_hook(_after_forward, with_kwargs=True, always_call=True)

    def __repr__(self) -> str:
        return f"<kvx.hf.Cache of {self.library.name}, {self._batch.slots} tokens seen>"

    def __bool__(self) -> bool:
        # Phi-3 would swap a true cache for a standard one, on meeting a long text.
        return not hasattr(self._config, "original_max_position_embeddings")

    def __deepcopy__(self, memo: dict[int, object]) -> Cache:
        """A fork, which shares its pages and its pool with this cache."""
        self._require_whole()
        fork = object.__new__(type(self))
        fork.__dict__.update(self.__dict__)
        fork._adopt(self._batch.fork())
        return fork

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kvx cache cannot be pickled; copy.deepcopy forks one")

    @property
    def is_initialized(self) -> bool:
        return self._batch.slots > 0

    @property
    def nbytes(self) -> int:
        """Codes, scales, residuals and a policy's signals, on all devices."""
        return sum(s.page_bytes + s.ring_bytes + s.ledger_bytes for s in self.stats())

    def stats(self) -> list[kvx.Stats]:
        """One for each run of layers on one device."""
        return [cache.stats() for cache in self._batch.caches]

    def set_budget(self, **changes: float | None) -> None:
        """Changes fields of the policy's `kvx.Budget` for every row, with no compile."""
        self._batch.set_budget(changes)

    def expect_prompt(self, attention_mask: torch.Tensor) -> None:
        """Tells a policy of a prompt that will come in chunks, by the mask of all of it."""
        if self._batch.slots:
            raise kvx.InvalidStateError("expect_prompt must come before the prompt's first chunk")
        if getattr(attention_mask, "ndim", None) != 2:
            raise kvx.InvalidArgumentError("attention_mask is not a tensor of [batch, tokens]")
        self._batch.prompt_lengths = torch.count_nonzero(attention_mask, dim=1).tolist()

    def set_hints(self, hints: torch.Tensor) -> None:
        """Gives the policy's `hint` signal for the tokens of the next pass, as [batch, tokens]."""
        if "hint" not in self.library.signals:
            raise kvx.InvalidArgumentError(f"{self.library.name} has no policy that reads hints")
        self._forward.hints = torch.as_tensor(hints).detach().float()

    def read(self, layer: int, row: int = 0, *, signal: str | None = None) -> kvx.Contents:
        """A row's tokens in one layer, decoded. Positions do not count padding."""
        self._require_whole()
        if not 0 <= row < len(self._batch.rows):
            raise kvx.InvalidArgumentError(f"row {row} is not among {len(self._batch.rows)} rows")
        sequences = self._batch.rows[row].sequences
        holder = next((s for s in sequences if layer in s.cache.layers), sequences[-1])
        return holder.read(layer, signal=signal)

    def append(self, states: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Stores keys and values from elsewhere: for each layer, [batch, kv_heads, tokens, dim]."""
        self._require_whole()
        if len(states) != len(self.layers):
            raise kvx.InvalidArgumentError(f"{len(states)} layers given for {len(self.layers)}")
        library = self.library
        if library.append_needs_q:
            raise kvx.UnsupportedError(f"the policy {library.policy} needs the tokens' queries")
        size, _, tokens, _ = (*states[0][0].shape, 0, 0, 0, 0)[:4]
        wanted = [(size, library.kv_heads, tokens, d) for d in (library.key_dim, library.value_dim)]
        for index, pair in enumerate(states):
            if (shapes := [tuple(tensor.shape) for tensor in pair]) != wanted:
                raise kvx.InvalidArgumentError(f"layer {index} has shapes {shapes}, not {wanted}")
        self._forward.check_hints(size, tokens)
        self._batch.start(size)
        self._forward.prepare(tokens, None, states[0][0].device)
        self._batch.plan(tokens, append_only=True)
        for layer, (keys, values) in zip(self._layers, states):
            layer.store(keys, values)
        self._commit()

    def reset(self) -> None:
        """Empties the cache, and keeps its pool for the next batch."""
        self._batch.clear()
        self._forward.owner, self._forward.layers_done, self._forward.hints = None, 0, None

    def crop(self, length: int) -> None:
        """Removes the last -`length` tokens; or, as in transformers 4, keeps the first `length`."""
        self._require_whole()
        self.activate_past_recording()
        batch, length = self._batch, int(length)
        slots = min(length, batch.slots) if length > 0 else max(batch.slots + length, 0)
        if slots < batch.most_slots - self._max_drop:
            raise kvx.InvalidArgumentError(
                f"cannot crop to {slots} tokens a cache that has reached {batch.most_slots}: "
                f"its max_drop is {self._max_drop}"
            )
        batch.crop(slots)

    def activate_past_recording(self) -> None:
        """transformers 5 calls this before assisted generation."""
        if self.library.policy:
            raise kvx.UnsupportedError(
                f"assisted generation and crop cannot work under the eviction policy "
                f"{self.library.policy}, which acts on drafts; pass policy='none'"
            )

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._require_whole()
        if self._batch.slots:
            rows = torch.arange(len(self._batch.rows), device="cpu")
            self._batch.select(rows[torch.as_tensor(indices, device="cpu")].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def _adopt(self, batch: Batch) -> None:
        self._batch, self._forward = batch, Forward()
        self._layers = [
            self._layer_type(index, cache, batch, self._forward)
            for cache in batch.caches
            for index in cache.layers
        ]
        super().__init__(layers=list(self._layers))

    def _require_whole(self) -> None:
        if self._forward.owner is not None or self._forward.layers_done:
            raise kvx.InvalidStateError(
                "a forward pass stopped partway, and left the cache's layers uneven; call reset()"
            )

    @torch.compiler.disable
    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        """Plans a forward pass, and routes the model's attention here."""
        self._require_whole()
        self._check_inputs(module, inputs)
        batch, forward = self._batch, self._forward
        ids = inputs.get("input_ids")
        given = inputs["inputs_embeds"] if ids is None else ids
        size, tokens = given.shape[:2]
        forward.check_hints(size, tokens)
        batch.start(size)
        real = batch.real_tokens(inputs.get("attention_mask"), tokens)
        counts = tokens if real is None else real.sum(dim=1).tolist()
        self._check_rotation(tokens)
        undeclared = self.library.policy and not batch.prompt_lengths
        if undeclared and tokens > 1 and forward.is_first and batch.slots:
            warnings.warn(
                f"the policy took the first {batch.slots} tokens for the whole prompt; if this is "
                "its next chunk, call expect_prompt(attention_mask) first",
                RuntimeWarning,
                stacklevel=2,
            )
        forward.prepare(tokens, real, given.device)
        forward.is_first = batch.slots == 0
        batch.plan(counts, append_only=forward.is_first)
        forward.owner = module
        _routing.enter(self._config)
        # Without positions, a model may work them out from the mask.
        if not forward.is_first and inputs.get("position_ids") is not None:
            inputs["attention_mask"] = _no_mask(given.device)

    @torch.compiler.disable
    def _end(self, succeeded: bool) -> None:
        forward = self._forward
        _routing.leave(self._config)
        forward.owner = None
        if forward.layers_done == len(self.layers):
            self._commit()
            return
        missing = forward.layers_done
        if missing == 0:
            self._batch.cancel()
        if succeeded:
            raise kvx.UnsupportedError(f"the model's layer {missing} did not attend through kvx")

    def _commit(self) -> None:
        self._batch.advance(self._forward.tokens, self._forward.real)
        self._forward.layers_done, self._forward.hints = 0, None

    def _check_inputs(self, module: Any, inputs: dict[str, Any]) -> None:
        if module.config.get_text_config() is not self._config:
            raise kvx.InvalidArgumentError("the cache was made for another model")
        if inputs.get("input_ids") is None and inputs.get("inputs_embeds") is None:
            raise kvx.InvalidArgumentError("the model needs input_ids or inputs_embeds")
        mask = inputs.get("attention_mask")
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise kvx.UnsupportedError("kvx takes only a 2-D attention_mask, which marks padding")
        if inputs.get("output_attentions"):
            raise kvx.UnsupportedError("kvx holds no attention matrix for output_attentions")
        images = inputs.get("pixel_values") is not None and inputs.get("token_type_ids") is not None
        if images and self._batch.slots:
            raise kvx.UnsupportedError(
                "an image's tokens attend in both directions, which only a first prompt can"
            )

    def _check_rotation(self, tokens: int) -> None:
        switch = self._rotary_switch
        if switch and 0 < (longest := max(self._batch.lengths())) <= switch < longest + tokens:
            raise kvx.UnsupportedError(
                f"past {switch} tokens this model's LongRoPE needs new keys for the whole text; "
                "call reset(), and give all of it as one prompt"
            )


@functools.cache
def _no_mask(device: torch.device) -> torch.Tensor:
    """transformers passes a 4-D mask on as it is, which saves building one that kvx ignores."""
    return torch.ones((1, 1, 1, 1), dtype=torch.bool, device=device)


def _devices(given: Any, layers: int) -> list[kvx.Device]:
    names = list(given) if isinstance(given, (list, tuple)) else [given] * layers
    if len(names) != layers:
        raise kvx.InvalidArgumentError(f"device lists {len(names)} devices for {layers} layers")
    return [kvx.torch._device_for(name) for name in names]


def _library(
    model: Any, spec: Any, devices: list[kvx.Device], overrides: dict[str, Any]
) -> kvx.Library:
    config = model.config.get_text_config()
    if not isinstance(spec, kvx.Library):
        # A config keeps the type that the model was saved in, not the one that it has now.
        dtype = "bf16" if model.dtype == torch.bfloat16 else "f16"
        vulkan = [device for device in devices if device.id.startswith("vulkan:")]
        defaults = {"dtype": dtype, "target": best_targets(devices), "for_device": vulkan}
        spec = kvx.compile(spec, model=config, **{**defaults, **overrides})
    elif overrides:
        raise kvx.InvalidArgumentError(f"a compiled library takes no {', '.join(overrides)}")
    if spec.layers != config.num_hidden_layers:
        raise kvx.InvalidArgumentError(
            f"the library has {spec.layers} layers, the model {config.num_hidden_layers}"
        )
    library: kvx.Library = spec
    return library


# These hooks stay on the model, and on its decoder for callers that go round the model's own. They
# do nothing without a kvx cache. The first to run begins the pass, so a compiled `forward` between
# the two finds it planned.
def _before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get("past_key_values")
    if not isinstance(cache, Cache):
        # No hook runs after a KeyboardInterrupt, so a pass may have been left routed.
        if not torch.compiler.is_compiling() and _routing.in_use():
            _routing.leave(module.config.get_text_config())
        return None
    owner = cache._forward.owner
    if owner is not None and owner is not module and cache._forward.layers_done == 0:
        return None
    inputs = dict(kwargs)
    if args:
        inputs.update(zip(list(inspect.signature(type(module).forward).parameters)[1:], args))
    cache._begin(module, inputs)
    return (), inputs


def _after_forward(module: Any, args: object, kwargs: dict[str, Any], output: object) -> None:
    cache = kwargs.get("past_key_values")
    if isinstance(cache, Cache) and cache._forward.owner is module:
        cache._end(succeeded=output is not None)
