"""With the f16 preset, each family gives the standard cache's logits in each mode."""

import functools

import pytest
import torch
from accelerate import dispatch_model
from families import BOUNDS, FAMILIES, MODES, beam_search, difference, second_turn, tiny
from torch.nn import ModuleList

import kvx

shared = functools.cache(tiny)


def halves(model, first, second):
    """A device map with the last layer on `second`."""
    layers = next(name for name, part in model.named_modules() if isinstance(part, ModuleList))
    weights = (name for name, _ in model.named_parameters(remove_duplicate=False))
    owners = {name.rpartition(".")[0] for name in (*weights, *dict(model.named_buffers()))}
    others = [name for name in sorted(owners) if not name.startswith(layers)]
    return {**dict.fromkeys(others, first), f"{layers}.0": first, f"{layers}.1": second}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match(family, mode, device, torch_device):
    model = shared(family, torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert difference(model, mode, cache) < BOUNDS[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_16_bit_models(family, dtype, device, torch_device):
    model = tiny(family, torch_device, dtype)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert cache.library.dtype == ("f16" if dtype == torch.float16 else "bf16")
    assert difference(model, second_turn, cache) < BOUNDS[dtype]


def test_a_scale_that_falls_with_the_layer(device, torch_device):
    model = tiny("gpt2", torch_device, attention="eager", scale_attn_by_inverse_layer_idx=True)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert difference(model, second_turn, cache) < BOUNDS[torch.float32]


def test_the_comparison_sees_a_lossy_cache(device, torch_device):
    model = shared("llama", torch_device)
    cache = kvx.hf.Cache(model, "q4_0", device=device)
    assert difference(model, second_turn, cache) > 5 * BOUNDS[torch.float32]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_device_map_that_offloads_a_layer(family, torch_device, tmp_path):
    model = tiny(family)
    places = ("cpu", "disk") if torch_device == "cpu" else (torch.device(torch_device).index, "cpu")
    model = dispatch_model(model, halves(model, *places), offload_dir=tmp_path)
    cache = kvx.hf.Cache(model, "f16")
    assert len(cache.stats()) == 1
    assert difference(model, beam_search, cache) < BOUNDS[torch.float32]


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_on_two_devices(family, device, torch_device):
    if not device.id.startswith("cuda"):
        pytest.skip("needs --device cuda:0, a GPU or the emulator, beside Vulkan")
    try:
        kvx.Device("vulkan:0")
    except kvx.NotFoundError as error:
        pytest.skip(str(error))
    model, devices = tiny(family), [device.id, "vulkan:0"]
    if torch_device != "cpu":  # the second layer really runs on the CPU, and kvx is not told
        model = dispatch_model(model, halves(model, device._place[1], "cpu"), main_device="cpu")
    for mode in MODES:
        cache = kvx.hf.Cache(model, "f16", device=devices if torch_device == "cpu" else None)
        assert [str(layer).split()[-1].rstrip(">") for layer in cache.layers] == devices
        assert difference(model, mode, cache) < BOUNDS[torch.float32]
