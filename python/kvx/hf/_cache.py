"""The cache that `generate` takes."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import transformers

import kvx
import kvx.torch
from kvx.hf import _hooks, _model, _recurrent, _routing, _states
from kvx.hf._batch import Batch
from kvx.hf._forward import Forward
from kvx.hf._layer import Layer
from kvx.hf._library import library_for
from kvx.hf._trial import Decoder
from kvx.torch._devices import device_for


class Cache(_hooks.HookedCache):
    """A compressed cache, to pass to `model` or its `generate` in place of the standard one.

    `spec` and `overrides` are those of `kvx.compile`, or `spec` is a compiled library. Each layer
    is cached on its own GPU, or through Vulkan if it runs on the CPU, unless `device` names one
    device for all layers or one for each. `max_bytes` limits the pool on each.
    """

    _layer_type = Layer

    def __init__(
        self,
        model: torch.nn.Module,
        spec: str | os.PathLike[str] | kvx.Library = "kvx",
        *,
        device: str | Sequence[str] | None = None,
        max_drop: int = 32,
        max_bytes: int | None = None,
        **overrides: Any,
    ) -> None:
        inner = _model.unwrap(model)
        decoder = _model.decoder_of(inner)
        self._decoder, self._configs = decoder, decoder.configs
        self._model_config, self._config = inner.config, inner.config.get_text_config()
        self._rotary_switch = _model.rotary_switch(self._config)
        devices = _devices(device, decoder)
        self.library = library_for(inner, decoder, spec, list(devices.values()), overrides)

        caches = []
        for name, run in itertools.groupby(devices, key=lambda number: str(devices[number])):
            numbers = list(run)
            layers = range(numbers[0], numbers[-1] + 1)
            options = {"layers": layers, "max_drop": max_drop, "max_bytes": max_bytes}
            caches.append(kvx.torch.Cache(self.library, name, **options))
        self._adopt(Batch(caches, max_drop))
        _hooks.install(_model.containers(inner, decoder.first_module))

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
        for number, layer in self._states.layers.items():
            _recurrent.copy_state(layer, fork.layers[number])
        return fork

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kvx cache cannot be pickled; copy.deepcopy forks one")

    @property
    def is_initialized(self) -> bool:
        return self._batch.slots > 0

    @property
    def nbytes(self) -> int:
        """Codes, scales, residuals and a policy's signals, on all devices; no recurrent state."""
        return sum(s.page_bytes + s.ring_bytes + s.ledger_bytes for s in self.stats())

    def stats(self) -> list[kvx.Stats]:
        """One for each run of layers on one device."""
        return [cache.stats() for cache in self._batch.caches]

    def set_budget(self, **changes: float | None) -> None:
        """Changes fields of the policy's `kvx.Budget` for every row, with no compile."""
        self._batch.set_budget(changes)

    def expect_prompt(self, attention_mask: torch.Tensor) -> None:
        """Has a policy choose once, at the end of a prompt that will come in chunks.

        The mask is that of the whole text, with the tokens that the cache already has.
        """
        self._require_whole()
        _check_mask(attention_mask)
        self._batch.expect_prompt(attention_mask)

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
        self.library.layer(layer)
        sequences = self._batch.rows[row].sequences
        holder = next((s for s in sequences if layer in s.cache.layers), sequences[-1])
        return holder.read(layer, signal=signal)

    def append(self, states: Any, attention_mask: torch.Tensor | None = None) -> None:
        """Stores a standard cache's tokens, or keys and values from elsewhere.

        `states` is that cache, or has a pair of [batch, kv_heads, tokens, dim] for each layer.
        `attention_mask` marks their padding, and covers the tokens that the cache already has too.
        """
        self._require_whole()
        batch, forward, library = self._batch, self._forward, self.library
        if library.append_needs_q:
            raise kvx.UnsupportedError(f"the policy {library.policy} needs the tokens' queries")
        known = None
        if attention_mask is not None:
            _check_mask(attention_mask)
            known = attention_mask.shape[1] - batch.slots
        pairs, tokens = _states.pairs_and_tokens(states, self._decoder, known)
        if self._states.layers and (batch.slots or not isinstance(states, transformers.Cache)):
            raise kvx.UnsupportedError(
                "this model has recurrent layers, so append takes only a standard cache, which "
                "has their states, and only while this cache is empty"
            )
        first_keys = pairs[min(pairs)][0]
        forward.check_hints(len(first_keys), tokens)
        batch.start(len(first_keys))
        real = batch.real_tokens(attention_mask, tokens)
        _states.check_padding(pairs, self._decoder.attentions, real)
        forward.prepare(tokens, real, first_keys.device)
        batch.plan(tokens if real is None else real.sum(dim=1).tolist(), append_only=True)
        for layer in self._layers:
            layer.store(*(_states.lengthened(held, tokens) for held in pairs[layer.index]))
        for number, layer in self._states.layers.items():
            _recurrent.copy_state(states.layers[number], layer)
        self._commit()
        # No window may reach the lost tokens.
        if any(keys.shape[2] < tokens for keys, _ in pairs.values()):
            batch.fewest_slots = batch.slots

    def reset(self) -> None:
        """Empties the cache, and keeps its pool for the next batch."""
        self._batch.clear()
        self._forward.owner, self._forward.layers_done, self._forward.hints = None, 0, None
        if self._states.layers:  # whose tensors have the size of the last batch
            self._adopt(self._batch)

    def crop(self, length: int) -> None:
        """Removes the last -`length` tokens; or, as in transformers 4, keeps the first `length`."""
        self._require_whole()
        batch, length = self._batch, int(length)
        if length == 0:
            self._states.crop(0)
            if _crop_to_zero_empties():
                self.reset()
            return
        self._refuse_policy()
        slots = min(length, batch.slots) if length > 0 else max(batch.slots + length, 0)
        if slots < batch.fewest_slots:
            raise kvx.InvalidArgumentError(
                f"cannot crop to {slots} tokens a cache that can go back only to "
                f"{batch.fewest_slots}: its max_drop is {batch.max_drop}, and a sliding window "
                "that was appended cannot go back at all"
            )
        tokens = batch.slots - slots
        self._states.require_past(tokens)
        batch.crop(slots)
        self._states.crop(tokens)

    def activate_past_recording(self, **options: Any) -> None:
        """transformers 5 calls this before assisted generation."""
        self._refuse_policy()
        self._states.record_past(options)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._batch.slots

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._require_whole()
        if self._batch.slots:
            rows = torch.arange(len(self._batch.rows), device="cpu")
            chosen = rows[torch.as_tensor(indices, device="cpu")]
            self._batch.select(chosen.tolist())
            self._states.select(chosen)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def _adopt(self, batch: Batch) -> None:
        """Makes the layers for these rows. Any recurrent states start empty."""
        decoder = self._decoder
        self._batch, self._forward = batch, Forward()
        # transformers looks a layer up by its number, so its own fill the gaps between kvx's.
        has_gaps = decoder.recurrent or max(decoder.attentions) >= len(decoder.attentions)
        standard = transformers.DynamicCache(config=self._model_config).layers if has_gaps else []
        layers = dict(enumerate(standard))
        self._layers = []
        for cache in batch.caches:
            for number in cache.cached_layers:
                both = number in decoder.recurrent
                kind = _recurrent.with_state(self._layer_type) if both else self._layer_type
                layers[number] = kind(number, decoder, cache, batch, self._forward)
                self._layers.append(layers[number])
                if both:
                    _recurrent.copy_state(standard[number], layers[number])
        self._states = _recurrent.States({number: layers[number] for number in decoder.recurrent})
        super().__init__(layers=list(layers.values()))

    def _refuse_policy(self) -> None:
        if self.library.policy:
            raise kvx.UnsupportedError(
                f"assisted generation and crop cannot work under the eviction policy "
                f"{self.library.policy}, which acts on drafts; pass policy='none'"
            )

    def _require_whole(self) -> None:
        if self._forward.owner is not None or self._forward.layers_done or self._batch.is_uneven:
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
        forward.prepare(tokens, real, given.device)
        forward.is_first = batch.slots == 0
        batch.plan(counts, append_only=forward.is_first)
        forward.owner = module
        _routing.enter(self._configs)
        # One token cannot look ahead. Without positions, a model may work them out from the mask.
        if tokens == 1 and not forward.is_first and inputs.get("position_ids") is not None:
            inputs["attention_mask"] = _no_mask(given.device)
        if self._decoder.is_latent:
            inputs[_routing.FORWARD_KEYWORD] = forward
        keep = inputs.get("logits_to_keep")
        if isinstance(keep, int) and 0 < keep < tokens and self._needs_every_query(keep):
            inputs["logits_to_keep"] = torch.arange(tokens - keep, tokens, device=given.device)

    def _needs_every_query(self, keep: int) -> bool:
        """Given a count of logits, Gemma 4 runs the layers that share a cache on those alone.

        A kvx step has a query for each token. A first prompt has the model's own attention, which
        is right for one query, but the model cannot tell which one it has while it is routed.
        """
        own = _routing.own_name(self._config)
        unscored = self._forward.is_first and not self.library.append_needs_q
        spared = unscored and keep == 1 and own in ("sdpa", "eager")
        return bool(self._decoder.readers) and not spared

    @torch.compiler.disable
    def _end(self, succeeded: bool) -> None:
        forward = self._forward
        _routing.leave(self._configs)
        forward.owner = None
        if forward.layers_done == len(self._decoder.order):
            self._commit()
            return
        missing = self._decoder.order[forward.layers_done]
        if forward.layers_done == 0:
            self._batch.cancel()
            self._batch.is_uneven |= bool(self._states.layers)  # they may have gone ahead
        if succeeded:
            raise kvx.UnsupportedError(
                f"the model's layer {missing} did not attend through kvx; gradient checkpointing "
                "keeps a cache from the layers, unless you call model.eval()"
            )

    def _commit(self) -> None:
        self._forward.check()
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
        wanted = inputs.get("output_attentions")
        if self._config.output_attentions if wanted is None else wanted:
            raise kvx.UnsupportedError("kvx holds no attention matrix for output_attentions")
        if inputs.get("use_cache") is False:
            raise kvx.InvalidArgumentError(
                "the model was given a kvx cache and use_cache=False, which may come from its "
                "config or generation_config; pass use_cache=True"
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


def _devices(given: Any, decoder: Decoder) -> dict[int, kvx.Device]:
    """For each layer with a KV cache."""
    if given is None:
        return {n: device_for(_model.device_of(module)) for n, module in decoder.modules.items()}
    layers = decoder.layers
    names = list(given) if isinstance(given, (list, tuple)) else [given] * layers
    if len(names) != layers:
        raise kvx.InvalidArgumentError(f"device lists {len(names)} devices for {layers} layers")
    return {number: device_for(names[number]) for number in decoder.attentions}


def _check_mask(mask: object) -> None:
    if getattr(mask, "ndim", None) != 2:
        raise kvx.InvalidArgumentError("attention_mask is not a tensor of [batch, tokens]")


@functools.cache
def _crop_to_zero_empties() -> bool:
    """Whether the installed transformers reads crop(0) as a length, or as no tokens to remove."""
    standard, token = transformers.DynamicCache(), torch.zeros((1, 1, 1, 1), device="cpu")
    standard.update(token, token, 0)
    standard.crop(0)
    return bool(standard.get_seq_length() == 0)
