"""The attention backend that `vllm serve MODEL --attention-backend KVX` chooses."""

import importlib.metadata

from kvx import UnsupportedError

# The hooks that a backend needs are vLLM's internals, which change from release to release.
_TESTED = "0.36"
_found = importlib.metadata.version("vllm")
if _found.split(".")[:2] != _TESTED.split("."):
    raise UnsupportedError(
        f"kvx's backend is tested with vLLM {_TESTED}, and this is vLLM {_found}; "
        'pip install "kvx[vllm]" brings a version that it knows'
    )

from kvx.vllm._backend import Backend  # noqa: E402

__all__ = ["Backend"]
