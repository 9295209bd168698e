"""A cache in a safetensors file. docs/saving.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch
import torch
import transformers

import kvx
from kvx.hf import _fingerprint, _model, _recurrent
from kvx.hf._batch import FirstTokens, Row

if TYPE_CHECKING:
    from kvx.hf._cache import Cache

_FORMAT, _VERSION = "kvx.hf.Cache", "1"
_SEQUENCE = "sequence."  # such a tensor has a checksum of its own
_MOST_SLOTS = 1 << 31


def save(cache: Cache, path: str | os.PathLike[str]) -> None:
    batch, model = cache._batch, cache._model_ref()
    if model is None:
        raise kvx.InvalidStateError("the cache's model has been freed, so it cannot be recorded")
    rows = batch.rows if batch.slots else []
    spec = cache.library._folder / "spec.mlir"
    state = {
        "spec": spec.read_text(encoding="utf-8") if spec.exists() else None,
        "dtype": cache.library.dtype,
        "model": _fingerprint.describe(model),
        "runs": _runs_of(cache),
        "max_drop": batch.max_drop,
        "batch": batch.settings(),
        "first": [row.first and [row.first.origin, row.first.position] for row in rows],
    }
    tensors = {**_fingerprint.sample(model), **dict(cache._states.tensors())}
    for index, row in enumerate(rows):
        tensors[f"padding.{index}"] = torch.tensor(row.padding, dtype=torch.int64, device="cpu")
        if row.first:
            tensors[f"first.{index}"] = row.first.inputs
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    text = json.dumps(state)
    checksum = _checksum(text, tensors)
    for index, row in enumerate(rows):
        for run, sequence in enumerate(row.sequences):
            tensors[f"{_SEQUENCE}{index}.{run}"] = torch.from_numpy(sequence.export())
    metadata = {"format": _FORMAT, "version": _VERSION, "state": text, "checksum": checksum}
    _write(Path(path), tensors, metadata)


def _write(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    target = path.resolve()
    partial = target.with_name(f".kvx-{secrets.token_hex(8)}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # the umask's, where safetensors would make it private
        safetensors.torch.save_file(tensors, partial, metadata)
        partial.chmod(mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", error)
        raise kvx.InvalidArgumentError(f"cannot write {path}: {reason}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def load(
    make: Callable[..., Cache],
    model: Any,
    path: str | os.PathLike[str],
    spec: Any,
    options: dict[str, Any],
) -> Cache:
    if not Path(path).is_file():
        raise kvx.NotFoundError(f"there is no file {path}")
    with _blaming(path), safetensors.safe_open(path, "pt") as file:
        state, tensors = _read_all_but_sequences(file)
        _fingerprint.require_same(_model.unwrap(model), state["model"], tensors)
        if spec is None:
            if "kvx.cache" not in (state["spec"] or "") or "{" not in state["spec"]:
                raise kvx.InvalidArgumentError("it holds no spec, so give load the library")
            spec, options = state["spec"] + "\n", {"dtype": state["dtype"], **options}
        options = {"max_drop": state["max_drop"], **options}
    cache = make(model, spec, **options)
    with _blaming(path), safetensors.safe_open(path, "pt") as file:
        _restore(cache, state, tensors, file)
    return cache


@contextlib.contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (kvx.InvalidArgumentError, kvx.IncompatibleError) as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    except safetensors.SafetensorError as error:
        message = f"cannot load {path}: it is truncated, damaged or not safetensors ({error})"
        raise kvx.InvalidArgumentError(message) from None
    except OSError as error:
        raise kvx.InvalidArgumentError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise kvx.InvalidArgumentError(f"cannot load {path}: it is damaged ({error!r})") from None


def _read_all_but_sequences(file: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    metadata = file.metadata() or {}
    if metadata.get("format") != _FORMAT:
        raise kvx.InvalidArgumentError("it is not a saved kvx cache")
    if metadata.get("version") != _VERSION:
        raise kvx.IncompatibleError(
            f"it has version {metadata.get('version')}, but kvx {kvx.__version__} reads only "
            f"version {_VERSION}"
        )
    names = [name for name in list(file.keys()) if not name.startswith(_SEQUENCE)]
    tensors = {name: file.get_tensor(name) for name in names}
    _require(_checksum(metadata["state"], tensors) == metadata["checksum"], "its checksum is wrong")
    return json.loads(metadata["state"]), tensors


def _restore(cache: Cache, state: Any, tensors: dict[str, torch.Tensor], file: Any) -> None:
    batch = cache._batch
    if state["runs"] != _runs_of(cache):
        raise kvx.IncompatibleError(
            f"its layers were divided among devices as {state['runs']}, and here are as "
            f"{_runs_of(cache)}; give load a device list that divides them alike"
        )
    saved = state["batch"]
    counts = [saved["slots"], saved["fewest_slots"], saved["exact_slots"], *saved["prompt_lengths"]]
    counts += [saved["declared_slots"] or 0, *(n for first in state["first"] for n in first or ())]
    counts += [n for begin, end in saved["decoded"] for n in (begin, end)]
    _require(all(type(n) is int and 0 <= n < _MOST_SLOTS for n in counts), "a count is impossible")
    _require(bool(saved["slots"]) == bool(state["first"]), "it has tokens and no rows")
    batch.restore_settings(saved)
    for index, places in enumerate(state["first"]):
        packed = (file.get_tensor(f"{_SEQUENCE}{index}.{run}") for run in range(len(batch.caches)))
        sequences = tuple(c.import_sequence(x.numpy()) for c, x in zip(batch.caches, packed))
        padding = tuple(map(int, tensors[f"padding.{index}"].tolist()))
        fits = all(a < b for a, b in zip((-1, *padding), (*padding, batch.slots)))
        lengths = {sequence.length for sequence in sequences}
        _require(fits and lengths == {batch.slots - len(padding)}, f"row {index}'s length is wrong")
        first = FirstTokens(_first_inputs(cache, tensors, index), *places) if places else None
        batch.rows.append(Row(sequences, padding, first))
    if batch.rows and cache._states.layers:
        _restore_states(cache, tensors)


def _first_inputs(cache: Cache, tensors: dict[str, torch.Tensor], index: int) -> torch.Tensor:
    inputs, model = tensors[f"first.{index}"], cache._model_ref()
    assert model is not None
    table = model.get_input_embeddings().weight
    if inputs.is_floating_point():
        _require(inputs.shape[1:] == table.shape[1:], "its first tokens have another width")
        return inputs.to(table.dtype)
    is_known = inputs.ndim == 1 and bool(((inputs >= 0) & (inputs < len(table))).all())
    _require(is_known, "its first tokens are not in the vocabulary")
    return inputs.long()


@torch.no_grad()
def _restore_states(cache: Cache, tensors: dict[str, torch.Tensor]) -> None:
    """A short pass gives each state its shape, type and device, which the file's values fill."""
    decoder, standard = cache._container(), transformers.DynamicCache(config=cache._model_config)
    assert decoder is not None
    ids = torch.zeros(
        (len(cache._batch.rows), 2), dtype=torch.long, device=_model.device_of(decoder)
    )
    decoder(input_ids=ids, use_cache=True, **{_model.cache_keyword(decoder): standard})
    for number, layer in cache._states.layers.items():
        _recurrent.copy_state(standard.layers[number], layer)
    for name, state in cache._states.tensors():
        _require(tensors[name].shape == state.shape, f"{name} has the wrong shape")
        state.copy_(tensors[name])


def _runs_of(cache: Cache) -> list[list[int]]:
    return [[each.layers[0], each.layers[-1]] for each in cache._batch.caches]


def _checksum(state: str, tensors: dict[str, torch.Tensor]) -> str:
    checksum = zlib.crc32(state.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise kvx.InvalidArgumentError(f"it is damaged: {fault}")
