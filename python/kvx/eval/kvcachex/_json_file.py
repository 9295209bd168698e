"""Reads the JSON files that a configuration names."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import kvx

MAX_BYTES = 16 << 20


def read(path: Path, key: str) -> Any:
    """`key` is the setting that named the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise refusal(path, key, f"is larger than the limit of {MAX_BYTES >> 20} MiB")
        return json.loads(data)  # from bytes, it takes a byte order mark and UTF-16
    except kvx.Error:
        raise
    except OSError as error:
        raise refusal(path, key, f"cannot be read: {error.strerror}") from None
    except RecursionError:
        raise refusal(path, key, "nests too deep") from None
    except ValueError as error:
        raise refusal(path, key, f"is not JSON: {error}") from None


def refusal(path: Path, key: str, problem: str) -> kvx.InvalidArgumentError:
    return kvx.InvalidArgumentError(f"{key}: {path} {problem}")
