"""A compressed cache for transformers 4.57 and 5."""

from kvx.hf._attach import Attachment, attach, detach
from kvx.hf._cache import Cache
from kvx.hf._graphs import Stats
from kvx.hf._hints import Tokens
from kvx.hf._likelihood import Likelihood, log_likelihoods

__all__ = [
    "Attachment",
    "Cache",
    "Likelihood",
    "Stats",
    "Tokens",
    "attach",
    "detach",
    "log_likelihoods",
]
