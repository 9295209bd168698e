"""Tells vLLM that there is an attention backend named KVX.

vLLM runs this in each of its processes, for everyone who has kvx installed. So it lies outside the
package, whose import loads a native library, and it leaves all else to `kvx.vllm`.
"""

from __future__ import annotations

import logging
from typing import Any

_NAME = "KVX"


class _BackendPath(str):
    """The value of the backend's member in vLLM's enum.

    A spawned process unpickles its config, and so looks that value up, before it loads any plugin.
    Unpickling the value therefore registers the backend.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered_path, ()


def _registered_path() -> str:
    from vllm.v1.attention.backends import registry

    path = _BackendPath("kvx.vllm.Backend")
    if _NAME not in registry.AttentionBackendEnum.__members__:
        registry.register_backend(_NAME, path)
    return path


def register() -> None:
    try:
        _registered_path()
    except Exception:  # A vLLM with other internals must still start for those who do not use kvx.
        logging.getLogger("vllm.kvx").debug("this vLLM cannot take kvx's backend", exc_info=True)
