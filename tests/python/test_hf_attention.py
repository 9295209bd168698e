"""kvx.hf attends as the model does on every path, or gives the reason why it cannot."""

import pytest
import torch
import transformers
from accelerate import disk_offload
from families import BOUNDS, difference, generate, greedy, prompt, second_turn, tiny
from tiny_models import CannotBuild, tiny_model

import kvx

BOUND = BOUNDS[torch.float32]
SHAPE = {"layers": 2, "q_heads": 4, "kv_heads": 2, "head_dim": 32}
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2}


def appended(as_given, lengths=(20, 20), masked=False):
    """A scenario in which the cache gets its prompt from a standard one."""

    def scenario(model, past):
        inputs = prompt(model, *(length + 3 for length in lengths))
        first = {name: tensor[:, :-3] for name, tensor in inputs.items()}
        is_ours = isinstance(past, kvx.hf.Cache)
        standard = transformers.DynamicCache(config=model.config) if is_ours else past
        model(**first, past_key_values=standard, logits_to_keep=1)
        if is_ours:
            past.append(as_given(standard), first["attention_mask"] if masked else None)
        assert past.get_seq_length() == max(lengths)
        generate(model, past, inputs)

    return scenario


def pairs(standard):
    return [(layer.keys, layer.values) for layer in standard.layers]


@pytest.mark.parametrize(
    ("family", "scenario"),
    [
        ("llama", appended(pairs)),
        ("llama", appended(list)),
        ("llama", appended(pairs, (20, 6), masked=True)),
        ("mistral", appended(lambda standard: standard)),
        ("mistral", appended(pairs, (20, 4), masked=True)),
        ("gemma2", appended(pairs)),
        ("gpt_oss", appended(lambda standard: standard)),
        ("opt", appended(pairs)),
    ],
)
def test_a_standard_cache_can_be_appended(family, scenario, device, torch_device):
    model = tiny(family, torch_device)
    assert difference(model, scenario, kvx.hf.Cache(model, "f16", device=device)) < BOUND


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_static_cache_can_be_appended(family, device, torch_device):
    def scenario(model, past):
        inputs = prompt(model, 23)
        static = transformers.StaticCache(config=model.config, max_cache_len=30)
        model(inputs["input_ids"][:, :20], past_key_values=static if past is cache else past)
        if past is cache:
            cache.append(static)
        generate(model, past, inputs)

    model = tiny(family, torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert difference(model, scenario, cache) < BOUND


@torch.no_grad()
def test_what_an_append_cannot_know_is_refused(device, torch_device):
    model = tiny("mistral", torch_device)
    standard = transformers.DynamicCache(config=model.config)
    model(**prompt(model, 20), past_key_values=standard)
    cache = kvx.hf.Cache(model, "f16", device=device)
    first, second = pairs(standard)
    for states, message in [
        ([first, second], "full sliding window of 7 tokens.*standard cache itself"),
        ([first, [x[:, :, :3] for x in second]], "layer 1 has shapes"),
        ([[torch.cat([x, x[:, :, :1]], 2) for x in first]] * 2, "full sliding window of 8"),
        ([first], "1 layers given for 2"),
    ]:
        with pytest.raises(kvx.InvalidArgumentError, match=message):
            cache.append(states)
    padded_on_the_right = (torch.arange(20, device=model.device) < 15)[None]
    with pytest.raises(kvx.UnsupportedError, match="layer 0 has padding within its sliding window"):
        cache.append(standard, padded_on_the_right)
    cache.append(standard)
    with pytest.raises(kvx.InvalidArgumentError, match="sliding window was appended"):
        cache.crop(-1)


@pytest.mark.parametrize("family", ["opt", "gemma3_text"])
def test_a_library_with_another_scale_gives_the_models_logits(family, device, torch_device):
    model = tiny(family, torch_device, **({} if family == "opt" else FULL_ATTENTION))
    heads = {"kv_heads": 4} if family == "opt" else {}
    library = kvx.compile("f16", target=device.target, **{**SHAPE, **heads})
    assert difference(model, second_turn, kvx.hf.Cache(model, library, device=device)) < BOUND


@pytest.mark.parametrize(
    ("family", "changes", "compiled", "message"),
    [
        ("llama", {}, {"sliding_window": 8}, "layer 0's sliding window is none.* is 8"),
        ("mistral", {}, {}, "layer 0's sliding window is 8.* is none"),
        ("qwen2", {}, {"sliding_window": 8}, "layer 0's sliding window is none.* is 8"),
        ("gemma2", FULL_ATTENTION, {}, "soft cap is 2.0.* is none"),
        ("llama", {}, {"softcap": 2}, "soft cap is none.* is 2"),
        ("gpt_oss", FULL_ATTENTION, {}, "sink logits is 4.* is none"),
        ("llama", {}, {"sinks": True}, "sink logits is none.* is 4"),
        ("llama", {"num_key_value_heads": 4}, {}, "kv_heads is 4.* is 2"),
    ],
)
def test_a_library_that_attends_otherwise(family, changes, compiled, message, device):
    library = kvx.compile("f16", target=device.target, **SHAPE, **compiled)
    with pytest.raises(kvx.UnsupportedError, match=message):
        kvx.hf.Cache(tiny(family, **changes), library, device=device)


@pytest.mark.parametrize(
    ("override", "message"),
    [({"scale": 0.5}, r"scale is 0.17.* is 0.5"), ({"sliding_window": 8}, "sliding window")],
)
def test_an_override_against_the_model(override, message, device):
    with pytest.raises(kvx.UnsupportedError, match=message):
        kvx.hf.Cache(tiny("llama"), "f16", device=device, **override)


def test_a_model_that_changes_under_its_cache(device, torch_device):
    model = tiny("gemma2", torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    attention = model.model.layers[0].self_attn
    attention.scaling *= 2
    assert difference(model, second_turn, cache) < BOUND
    attention.attn_logit_softcapping = None
    with pytest.raises(kvx.UnsupportedError, match=r"layer 0's soft cap is None, but was 2.0"):
        model(prompt(model, 1, 1)["input_ids"], past_key_values=cache)
    assert kvx.hf.Cache(model, "f16", device=device).library.layer(0).softcap is None


def test_an_attention_function_that_does_more_than_it_says(monkeypatch):
    model = tiny("llama", attention="eager")
    module = transformers.models.llama.modeling_llama
    plain = module.eager_attention_forward

    def clipped(module, q, *arguments, **keywords):
        return plain(module, q.clamp(-1, 1), *arguments, **keywords)

    monkeypatch.setattr(module, "eager_attention_forward", clipped)
    with pytest.raises(kvx.UnsupportedError, match="no softmax of scaled dot products"):
        kvx.hf.Cache(model)


def test_making_a_cache_leaves_the_model_and_the_seed_alone(device):
    model = tiny("gpt2").train()
    model.transformer.remembered = "a prompt"
    model.transformer.register_forward_hook(lambda module, *_: setattr(module, "remembered", None))
    seed = torch.get_rng_state()
    kvx.hf.Cache(model, "f16", device=device)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(module.training for module in model.modules())
    assert model.transformer.remembered == "a prompt"


@pytest.fixture
def gemma3(torch_device):
    text = tiny("gemma3_text").config.to_dict()
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1}
    vision.update(intermediate_size=16, image_size=16, patch_size=8)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval().to(torch_device)


def test_gemma3_with_a_vision_tower(gemma3, device):
    assert difference(gemma3, second_turn, kvx.hf.Cache(gemma3, "f16", device=device)) < BOUND


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_images_tokens_see_one_another_in_any_turn(attention, gemma3, device):
    inputs = prompt(gemma3, 24, 23)
    embedded = gemma3.get_input_embeddings()(inputs["input_ids"]).detach()
    kinds = torch.zeros((2, 24), dtype=torch.long, device=gemma3.device)
    kinds[:, 2:6] = kinds[0, 13:17] = kinds[1, 14:16] = kinds[1, 17:20] = 1

    def scenario(model, past):
        for start, end in [(0, 8), (8, 12), (12, 21), (21, 24)]:
            model(
                inputs_embeds=embedded[:, start:end],
                attention_mask=inputs["attention_mask"][:, :end],
                token_type_ids=kinds[:, :end],
                past_key_values=past,
                logits_to_keep=7,
            )

    gemma3.set_attn_implementation(attention)
    assert difference(gemma3, scenario, kvx.hf.Cache(gemma3, "f16", device=device)) < BOUND


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_is_causal_false_after_a_prefix(attention, device, torch_device):
    def scenario(model, past):
        for ids, causal in zip(prompt(model, 12)["input_ids"].split(6, dim=1), (True, False)):
            model(ids, past_key_values=past, is_causal=causal)

    model = tiny("llama", torch_device, attention=attention)
    cache = kvx.hf.Cache(model, "f16", device=device)
    if attention == "eager" and transformers.__version__.startswith("4."):  # which ignores it
        assert difference(model, scenario, cache) < BOUND
        return
    with pytest.raises(kvx.UnsupportedError, match="both directions"):
        scenario(model, cache)


def with_huge_values(model):
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.v_proj.weight *= 2.0**17
            layer.self_attn.o_proj.weight /= 2.0**17
    return model


def test_an_fp32_model_gets_its_checkpoints_type(device, torch_device, tmp_path):
    with_huge_values(tiny("llama")).bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    cache = kvx.hf.Cache(model.to(torch_device), "f16", device=device)
    assert cache.library.dtype == "bf16"
    assert difference(model, second_turn, cache) < BOUNDS[torch.bfloat16]
    offloaded = disk_offload(model, tmp_path / "disk", execution_device=model.device)
    assert kvx.hf.Cache(offloaded, "f16", device=device).library.dtype == "bf16"


@pytest.mark.parametrize("path", ["prompt", "step", "append"])
@torch.no_grad()
def test_a_value_past_f16_is_an_error(path, device, torch_device):
    model = tiny("llama", torch_device)
    cache, inputs = kvx.hf.Cache(model, "f16", device=device), prompt(model, 5)
    assert cache.library.dtype == "f16"
    if path == "step":
        model(**inputs, past_key_values=cache)
    standard = transformers.DynamicCache()
    with_huge_values(model)(**inputs, past_key_values=standard)
    with pytest.raises(kvx.InvalidArgumentError, match=r"past 65504.*dtype='bf16'"):
        if path == "append":
            cache.append(standard)
        else:
            model(inputs["input_ids"], past_key_values=cache)
    with pytest.raises(kvx.InvalidStateError, match="reset"):
        greedy(model, cache)
    wider = kvx.hf.Cache(model, "f16", device=device, dtype="bf16")
    assert difference(model, greedy, wider) < BOUNDS[torch.bfloat16]


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("deepseek_v32", {}, "a trained indexer"),
        ("glm_moe_dsa", {}, "a trained indexer"),
        ("deepseek_v4", {}, "a trained indexer"),
        ("bloom", {}, "AttentionInterface"),
        ("falcon", {"alibi": True}, "AttentionInterface|adds a bias"),
        ("mamba2", {}, "no layer has a KV cache|keeps conv_"),
        ("minimax", {}, "keeps linear_cache"),
        ("diffllama", {}, "AttentionInterface|changes its keys or values"),
        ("mllama", {"cross_attention_layers": [1]}, "cross-attention"),
        ("doge", {}, "adds a bias"),
        ("llama", {"head_dim": 640}, "head.dim.*512"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(model_type, changes, reason, device):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    try:
        model = tiny_model(model_type, **changes)
    except CannotBuild as error:
        pytest.skip(str(error)[:200])
    with pytest.raises(kvx.UnsupportedError, match=f"serve {type(model).__name__}: .*({reason})"):
        kvx.hf.Cache(model, device=device)


def test_cross_attention_is_refused():
    with torch.device("meta"):
        model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.T5Config(num_layers=1))
    with pytest.raises(kvx.UnsupportedError, match="cross-attention"):
        kvx.hf.Cache(model)
