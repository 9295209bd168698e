"""A tiny model in a folder, and ways to run kvx-eval on it."""

import csv

import tokenizers
import transformers
from families import FAMILIES, tiny
from todays_models import todays

from kvx.eval import _cli

CONTEXT = 64


def save_model(folder, family="llama", **changes):
    """Its tokens are bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    build = tiny if family in FAMILIES else todays
    build(family, vocab_size=len(alphabet), **changes).save_pretrained(folder)
    return folder


def kvx_eval(*arguments):
    try:
        return _cli.main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


def metrics(folder):
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        return {row["scheme"]: row for row in csv.DictReader(file)}
