"""Vision-language models give the standard cache's logits, with an image in each of two turns."""

import pytest
import torch
import transformers
from families import BOUNDS, difference
from tiny_models import tiny_settings

import kvx

IMAGE, START = 250, 251
_TOWER = {"hidden_size": 32, "intermediate_size": 32}


def qwen3_5():
    settings = tiny_settings("qwen3_5_text", head_dim=64)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    settings["rope_parameters"] = rope | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = _TOWER | {"depth": 1, "num_heads": 2, "patch_size": 4, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(
        text_config=settings, vision_config=tower, image_token_id=IMAGE, vision_start_token_id=START
    )
    image = {"pixel_values": torch.randn(16, 3 * 2 * 4 * 4)}
    return config, image | {"image_grid_thw": torch.tensor([[1, 4, 4]])}


def gemma4():
    settings = tiny_settings("gemma4_text", use_bidirectional_attention="vision")
    tower = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    tower |= {"head_dim": 32, "patch_size": 4, "pooling_kernel_size": 2}
    tower["position_embedding_size"] = 16
    config = transformers.Gemma4Config(
        text_config=settings, vision_config=tower, audio_config=None, image_token_id=IMAGE
    )
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    return config, {"pixel_values": torch.rand(1, 16, 3 * 4 * 4), "image_position_ids": places}


def llama4():
    tower = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    tower |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
    config = transformers.Llama4Config(
        text_config=tiny_settings("llama4_text"), vision_config=tower, image_token_index=IMAGE
    )
    return config, {"pixel_values": torch.randn(1, 3, 16, 16)}


@pytest.mark.full
@pytest.mark.parametrize("family", [qwen3_5, gemma4, llama4])
def test_an_image_in_each_turn(family, device, torch_device):
    if family.__name__ not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family.__name__}")
    torch.manual_seed(0)
    config, image = family()
    image = {name: tensor.to(torch_device) for name, tensor in image.items()}
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().to(torch_device)
    turn = torch.tensor([[5, 6, START, *[IMAGE] * 4, 7, 8, 9]], device=torch_device)

    def scenario(model, past):
        for ids in (turn, turn[:, :1], turn, turn[:, :1]):
            inputs = image if ids is turn else {}
            if inputs and family is not llama4:
                inputs = inputs | {"mm_token_type_ids": (ids == IMAGE).long()}
            seen = past.get_seq_length()
            positions = torch.arange(seen, seen + ids.shape[1], device=torch_device)[None]
            model(ids, position_ids=positions, past_key_values=past, **inputs)

    standard = transformers.DynamicCache(config=model.config)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert difference(model, scenario, cache, standard) < BOUNDS[torch.float32]
