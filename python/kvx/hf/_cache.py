"""The cache that `generate` takes."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import re
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

import kvx
import kvx.torch
from kvx import _compile
from kvx.hf import _graphs, _hints, _hooks, _model, _press, _recurrent, _saved, _states
from kvx.hf._batch import Batch
from kvx.hf._first_tokens import Mover
from kvx.hf._forward import Forward
from kvx.hf._layer import Layer
from kvx.hf._library import library_for
from kvx.hf._passes import Passes
from kvx.hf._trial import Decoder
from kvx.torch._devices import device_for, home_of


class Cache(Passes):
    """A compressed cache, to pass to `model` or its `generate` in place of the standard one.

    `spec` and `overrides` are those of `kvx.compile`, or `spec` is a compiled library. Each layer
    is cached on its own GPU, or through Vulkan if it runs on the CPU, unless `device` names one
    device for all layers or one for each. `max_bytes` limits the pool on each. `score` is a
    function that gives each token of a prompt its priority, and `press` is one of kvpress.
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
        cuda_graphs: bool = True,
        score: _hints.Scorer | None = None,
        press: Any = None,
        **overrides: Any,
    ) -> None:
        inner = _model.unwrap(model)
        decoder = _model.decoder_of(inner)
        containers = _model.containers(inner, decoder.first_module)
        self._model_ref, self._container = weakref.ref(inner), weakref.ref(containers[-1])
        self._decoder, self._scorer, self._own_press = decoder, score, press
        self._model_config, self._config = inner.config, inner.config.get_text_config()
        self._rotary_switch = _model.rotary_switch(self._config)
        devices = _devices(device, decoder)
        if policy := _policy_for(score, press, decoder):
            overrides = _with_policy(spec, overrides, policy)
        self.library = library_for(inner, decoder, spec, list(devices.values()), overrides)
        if press is not None and self.library.policy != policy:
            raise kvx.InvalidArgumentError(f"a press needs policy='{policy}'")
        if score is not None and "hint" not in self.library.signals:
            raise kvx.InvalidArgumentError(
                f"score needs a policy that reads hints, such as '{policy}'"
            )
        self._mover = Mover(self.library, decoder, self._config)
        self._pace = _graphs.Pace(is_allowed=cuda_graphs)
        self._relatives: weakref.WeakSet[Batch] = weakref.WeakSet()  # all that use the pool

        caches = []
        for name, run in itertools.groupby(devices, key=lambda number: str(devices[number])):
            numbers = list(run)
            layers = range(numbers[0], numbers[-1] + 1)
            options = {"layers": layers, "max_drop": max_drop, "max_bytes": max_bytes}
            caches.append(kvx.torch.Cache(self.library, name, **options))
        self._adopt(Batch(caches, max_drop))
        _hooks.install([*_model.adapter_wrappers(model), *containers])

    @classmethod
    def load(
        cls,
        model: torch.nn.Module,
        path: str | os.PathLike[str],
        spec: str | os.PathLike[str] | kvx.Library | None = None,
        **options: Any,
    ) -> Cache:
        """The cache that `save` wrote, on any device. The options are those of a new cache.

        The file has its own spec. If you give one, the file must have been saved under it.
        """
        return _saved.load(cls, model, path, spec, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the packed tokens to a safetensors file, whole or not at all."""
        self._require_whole()
        _saved.save(self, path)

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
        raise TypeError(
            "a kvx cache cannot be pickled; its save() writes a file, and copy.deepcopy forks it"
        )

    @property
    def is_initialized(self) -> bool:
        return self._batch.slots > 0

    @property
    def nbytes(self) -> int:
        """Codes, scales, residuals and a policy's signals, on all devices; no recurrent state."""
        return sum(s.page_bytes + s.ring_bytes + s.ledger_bytes for s in self.stats())

    def stats(self) -> list[_graphs.Stats]:
        """One for each run of layers on one device."""
        pace = self._pace
        steps: dict[str, Any] = {
            "replayed_steps": pace.replayed_steps,
            "eager_reason": pace.eager_reason,
        }
        return [_graphs.Stats(**vars(cache.stats()), **steps) for cache in self._batch.caches]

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

    def set_hints(self, hints: Any) -> None:
        """Gives the policy's `hint` signal for the tokens of the next pass.

        `hints` is [batch, tokens] or [batch, kv_heads, tokens], or a dict of such tensors by layer.
        """
        self._forward.hints = _hints.by_layer(hints, self.library)

    def replace_hints(self, hints: Any) -> None:
        """Like `set_hints`, for all the tokens that the cache has seen, padding included."""
        self._require_whole()
        batch, by_layer = self._batch, _hints.by_layer(hints, self.library)
        _hints.check_shape(by_layer, len(batch.rows), batch.slots)
        for index, (row, real) in enumerate(zip(batch.rows, batch.mask())):
            for layer, tensor in by_layer.items():
                sequence = row.holder_of(layer)
                own = tensor[index : index + 1, :, real.to(tensor.device)]
                sequence.set_hints(layer, _hints.as_rows(own).to(home_of(sequence.cache.device)))

    def evict(self) -> None:
        """Has the policy cut every row to its budget now, and not only when that is next due."""
        self._require_whole()
        self._spare_decoded(0)
        for row in self._batch.rows:
            for sequence in row.sequences:
                sequence.evict()

    def read(self, layer: int, row: int = 0, *, signal: str | None = None) -> kvx.Contents:
        """A row's tokens in one layer, decoded. Positions do not count padding."""
        self._require_whole()
        if not 0 <= row < len(self._batch.rows):
            raise kvx.InvalidArgumentError(f"row {row} is not among {len(self._batch.rows)} rows")
        self.library.layer(layer)
        return self._batch.rows[row].holder_of(layer).read(layer, signal=signal)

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
        _graphs.withdraw(self)
        forward = self._forward
        forward.press_hooks.close()
        forward.owner, forward.layers_done, forward.hints = None, 0, {}
        forward.split, forward.next_is_stepwise = None, False
        if self._states.layers:  # whose tensors have the size of the last batch
            self._adopt(self._batch)

    def crop(self, length: int) -> None:
        """Removes the last -`length` tokens; or, as in transformers 4, keeps the first `length`.

        It is exact within `max_drop`. Further back, a few tokens may be quantized once more.
        """
        self._require_whole()
        batch, length = self._batch, int(length)
        if length == 0:
            self._states.crop(0)
            if _crop_to_zero_empties():
                self.reset()
            return
        # Older versions of transformers give no other sign of assisted generation.
        if (
            (caller := inspect.currentframe())
            and caller.f_back
            and "assisted" in caller.f_back.f_code.co_name
        ):
            self._refuse_policy()
        slots = min(length, batch.slots) if length > 0 else max(batch.slots + length, 0)
        if slots < batch.fewest_slots:
            raise kvx.InvalidArgumentError(
                f"cannot crop to {slots} tokens a cache that can go back only to "
                f"{batch.fewest_slots}, since a sliding window was appended without its past"
            )
        tokens = batch.slots - slots
        if slots == 0 < tokens:
            self.reset()
            return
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

    def _sibling(self) -> Cache:
        """Of a cache that is empty: another in the same pool."""
        sibling = copy.deepcopy(self)
        sibling._pace = _graphs.Pace(self._pace.is_allowed)
        return sibling

    def _has_relatives(self) -> bool:
        return len(self._relatives) > 1

    def _retire(self) -> None:
        """Leaves the pool to others, before the collector would."""
        self.reset()
        self._relatives.discard(self._batch)

    def _adopt(self, batch: Batch) -> None:
        """Makes the layers for these rows. Any recurrent states start empty."""
        decoder = self._decoder
        self._batch, self._forward = batch, Forward()
        self._relatives.add(batch)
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
                f"assisted generation cannot work under the eviction policy "
                f"{self.library.policy}, which acts on drafts; pass policy='none'"
            )


def _policy_for(score: Any, press: Any, decoder: Decoder) -> str | None:
    if score is not None and press is not None:
        raise kvx.InvalidArgumentError("give either score or press")
    if press is not None:
        _press.check(press, decoder)
        return _press.POLICY
    if score is not None and (hasattr(score, "forward_hook") or not callable(score)):
        raise kvx.InvalidArgumentError(
            f"score is a {type(score).__name__}, not a function; a press of kvpress goes in press="
        )
    return None if score is None else _hints.POLICY


def _with_policy(spec: Any, overrides: dict[str, Any], policy: str) -> dict[str, Any]:
    """A spec of the caller's own, like a compiled library, keeps a policy that it has."""
    if isinstance(spec, kvx.Library):
        return overrides
    is_file = _compile.names_a_file(spec) and Path(spec).is_file()
    text = Path(spec).read_bytes() if is_file else str(spec).encode()
    has_own = b"kvx.evict" in re.sub(rb"//.*", b"", text)
    return overrides if has_own else {"policy": policy, **overrides}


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
