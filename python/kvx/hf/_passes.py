"""What a cache does as each forward pass begins and ends."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

import kvx
from kvx.hf import _capture, _graphs, _hints, _hooks, _model, _pieces, _press, _recurrent, _routing
from kvx.hf._batch import STOPPED, Batch
from kvx.hf._first_tokens import Mover
from kvx.hf._trial import Decoder


class Passes(_hooks.HookedCache):
    library: kvx.Library
    _model_ref: weakref.ref[Any]
    _container: weakref.ref[Any]  # the innermost model that holds the layers
    _config: Any  # of the text model
    _decoder: Decoder
    _batch: Batch
    _states: _recurrent.States
    _mover: Mover
    _pace: _graphs.Pace
    _scorer: _hints.Scorer | None
    _own_press: Any
    _rotary_switch: int | None

    def _require_whole(self) -> None:
        if self._forward.owner is not None or self._forward.layers_done or self._batch.fault:
            raise kvx.InvalidStateError(f"{self._batch.fault or STOPPED}; call reset()")

    def _spare_decoded(self, counts: int | list[int]) -> None:
        """They have no score and so rank highest, but must not crowd out the prompts' tokens."""
        if self._scorer is not None and self.library.policy == _hints.POLICY and self._batch.slots:
            self._batch.spare_decoded(counts)

    @torch.compiler.disable
    def _divide(self, module: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        self._require_whole()
        self._check_inputs(module, inputs)
        return inputs if self._forward.next_is_stepwise else _pieces.divide(self, module, inputs)

    @torch.compiler.disable
    def _join(self, output: Any) -> Any:
        split, self._forward.split = self._forward.split, None
        if output is None:
            _pieces.note_failure(self, split.slots)
            return None
        return split.join(self, output)

    @torch.compiler.disable
    def _begin(self, module: Any, inputs: dict[str, Any]) -> None:
        """Plans a forward pass, and routes the model's attention here."""
        batch, forward, given = self._batch, self._forward, _model.tokens_of(inputs)
        size, tokens = given.shape[:2]
        is_stepwise, forward.next_is_stepwise = forward.next_is_stepwise and tokens > 1, False
        forward.check_hints(size, tokens)
        batch.start(size)
        real = batch.real_tokens(inputs.get("attention_mask"), tokens)
        self._check_rotation(tokens, is_stepwise)
        self._mover.before_pass(module, batch, inputs, real)
        forward.prepare(tokens, real, given.device)
        forward.is_first, forward.is_stepwise = batch.slots == 0, is_stepwise
        steps = tokens if is_stepwise else 1
        counts = tokens // steps if real is None else (real.sum(dim=1) // steps).tolist()
        if forward.is_first or tokens > steps:
            forward.scorer = self._scorer
            self._spare_decoded(counts)
        try:
            if forward.is_first:
                self._enter_press()
            batch.plan(counts, append_only=forward.is_first, steps=steps)
        except BaseException:
            forward.press_hooks.close()
            raise
        forward.owner = module
        _capture.note_pass_begins()
        _routing.enter(self._decoder.configs)
        if tokens == 1 and not forward.is_first:
            _graphs.offer(self, module, inputs)
        # One token cannot look ahead. Without positions, a model may work them out from the mask.
        if tokens == 1 and not forward.is_first and inputs.get("position_ids") is not None:
            inputs["attention_mask"] = _no_mask(given.device)
        if self._decoder.is_latent:
            inputs[_routing.FORWARD_KEYWORD] = forward
        keep = inputs.get("logits_to_keep")
        if isinstance(keep, int) and 0 < keep < tokens and self._needs_every_query(keep):
            inputs["logits_to_keep"] = torch.arange(tokens - keep, tokens, device=given.device)

    def _enter_press(self) -> None:
        hooks = self._forward.press_hooks
        presses = _press.at_work(self._decoder)
        for press in presses:
            _press.check(press, self._decoder)
        if presses and self.library.policy != _press.POLICY:
            raise kvx.InvalidArgumentError(
                f"a press of kvpress is at work on the model, so the cache needs "
                f"policy='{_press.POLICY}'"
            )
        if self._own_press is not None and not presses:
            hooks.enter_context(self._own_press(self._model_ref()))
        if presses or self._own_press is not None:
            _press.enter(hooks, self._decoder, self._forward)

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
        _routing.leave(self._decoder.configs)
        _graphs.withdraw(self)
        forward.press_hooks.close()
        forward.owner = None
        _capture.note_pass_ends()
        if forward.layers_done == len(self._decoder.order):
            self._commit()
            return
        missing = self._decoder.order[forward.layers_done]
        if forward.layers_done == 0:
            self._batch.cancel()
            if self._states.layers:  # they may have gone ahead
                self._batch.fault = STOPPED
        if succeeded:
            raise kvx.UnsupportedError(
                f"the model's layer {missing} did not attend through kvx; gradient checkpointing "
                "keeps a cache from the layers, unless you call model.eval()"
            )

    def _commit(self) -> None:
        forward, batch = self._forward, self._batch
        forward.check()
        is_decoding = batch.slots > 0 and (forward.tokens == 1 or forward.is_stepwise)
        batch.advance(forward.tokens, forward.real, is_decoding)
        forward.layers_done, forward.hints = 0, {}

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

    def _check_rotation(self, tokens: int, is_stepwise: bool) -> None:
        switch = self._rotary_switch
        if switch and 0 < (longest := max(self._batch.lengths())) <= switch < longest + tokens:
            advice = "call reset(), and give all of it as one prompt"
            if is_stepwise:
                advice = "scored tokens are decoded, so all must lie on one side of that length"
            raise kvx.UnsupportedError(
                f"past {switch} tokens this model's LongRoPE needs new keys for the whole text; "
                f"{advice}"
            )


@functools.cache
def _no_mask(device: torch.device) -> torch.Tensor:
    """transformers passes a 4-D mask on as it is, which saves building one that kvx ignores."""
    return torch.ones((1, 1, 1, 1), dtype=torch.bool, device=device)
