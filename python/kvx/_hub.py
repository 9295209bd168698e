"""Models that are named on Hugging Face's hub."""

from __future__ import annotations

import os
import re

from kvx._errors import NotFoundError


def config_of(model: str) -> str:
    """The downloaded config.json of a model on the hub. A path comes back as it is."""
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) and not os.path.lexists(model)
    if not is_name or model.lower().endswith((".json", ".gguf")):
        return model
    try:
        from huggingface_hub import hf_hub_download

        return str(hf_hub_download(model, "config.json"))
    except ImportError:
        reason = "a name on the hub needs huggingface_hub, which the extra kvx[hf] brings"
    except Exception as error:  # the hub's and its HTTP client's have no common base
        reason = "the hub gave no config.json for it: " + str(error).strip().partition("\n")[0]
    raise NotFoundError(f"the model {model} is not a file or a folder, and {reason}")
