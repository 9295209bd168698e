"""Loads the model under test."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import kvx
from kvx.eval._records import Run

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Subject:
    name: str
    model: Any
    tokenizer: Any

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def max_tokens(self) -> int | None:
        """The longest context that the model takes."""
        limit: int | None = getattr(self.config, "max_position_embeddings", None)
        return limit

    @property
    def opening(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it has one."""
        first = self.tokenizer("a").input_ids[:1]
        return [token for token in first if token == self.tokenizer.bos_token_id]

    def encode(self, text: str) -> list[int]:
        """Without special tokens."""
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= (known := self.config.vocab_size):
            raise kvx.InvalidArgumentError(
                f"{self.name}'s tokenizer gives token {max(ids)}, but its model has only {known}"
            )
        return ids

    def new_run(self, **fields: Any) -> Run:
        device = self.model.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return Run(self.name, name, str(self.model.dtype).removeprefix("torch."), **fields)


def load(name: str, device: str = "auto", dtype: str = "auto", **options: Any) -> Subject:
    """A model of the hub or a folder. `options` are `from_pretrained`'s, such as `revision`.

    `device` is auto, cpu or cuda[:N]. `dtype` is a key of DTYPES, or auto: the checkpoint's on a
    GPU, and f32 on a CPU, where 16 bits are slow.
    """
    place = _torch_device(device)
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):  # noqa: PTH112
        raise kvx.NotFoundError(f"the model's folder {name} does not exist")
    automatic = "auto" if place.type == "cuda" else torch.float32
    transformers.logging.disable_progress_bar()
    options = {"trust_remote_code": False, **options}
    try:
        # Other formats of weights are pickles.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=DTYPES.get(dtype, automatic), use_safetensors=True, **options
        )
        options.pop("attn_implementation", None)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # the hub, safetensors and tokenizers each have their own
        reason = str(error).strip().partition("\n")[0]
        raise kvx.InvalidArgumentError(f"cannot load the model {name}: {reason}") from None
    if not tokenizer("a", add_special_tokens=False).input_ids:  # transformers 5 makes an empty one
        raise kvx.InvalidArgumentError(f"cannot load the model {name}: it has no tokenizer")
    return Subject(name, model.to(place).eval().requires_grad_(False), tokenizer)


def _torch_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    present = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if ("cuda:0" if name == "cuda" else name) not in present:
        raise kvx.NotFoundError(f"PyTorch has no device {name}, but {', '.join(present)}")
    return torch.device(name)
