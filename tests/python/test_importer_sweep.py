"""`--model` against transformers itself, for every causal model type: it is right, or refuses."""

import copy
import functools
import json
import re
import subprocess

import pytest
import torch
from observed_attention import PROMPT, observe
from tiny_models import (
    WINDOW,
    CannotBuild,
    causal_model_types,
    model_of,
    tiny_config,
    tiny_settings,
)
from transformers import CONFIG_MAPPING, AutoConfig

from kvx._paths import COMMANDS

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

# Every other type that kvx knows must import.
_REFUSED_BY_REASON = {
    "no layer of the model has a KV cache": "falcon_mamba mamba mamba2 rwkv xlstm",
    "ALiBi": "bloom mpt",
    "relative position biases": "cpmant inkling_text inkling2_text inkling2_loop_text xlnet",
    "bidirectional": "big_bird megatron-bert rembert roformer xlm",
    "cross-attention": "bart bigbird_pegasus blenderbot blenderbot-small blt marian mbart mllama "
    "musicgen musicgen_melody mvp pegasus plbart prophetnet trocr whisper",
    "chunk": "reformer",
    "another model's cache": "gemma4_assistant gemma4_unified_assistant",
    "select": "axk2 deepseek_v32 deepseek_v4 dots3_note dots3_note_text glm_moe_dsa hy_v4 "
    "kolibri1_1 qwen4 qwen4_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
    "a router": "jetmoe",
    "differential": "diffllama",
    "a mask that it computes": "doge",
    "several times": "dory hrm_text",
}
REFUSED = {name: why for why, names in _REFUSED_BY_REASON.items() for name in names.split()}
# A later transformers brings families that kvx does not know, but these it must.
POPULAR = (
    "cohere2 deepseek_v2 deepseek_v3 exaone4 falcon falcon_h1 gemma gemma2 gemma3 gemma3n gemma4 "
    "glm4_moe llama4 mimo_v2_flash "
    "gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoehybrid jamba kimi_linear "
    "lfm2 llama minimax_m2 ministral3 mistral mixtral nemotron_h olmo3 opt phi phi3 qwen2 "
    "qwen2_moe qwen3 qwen3_5 qwen3_moe qwen3_next recurrent_gemma smollm3 starcoder2"
)
# The decoders of vision-language models, which are not causal model types of their own.
TEXT_TYPES = (
    "emu3_text_model glm4v_moe_text glm4v_text granite4_vision_text granite_docling_text "
    "muse_glimmer_text qwen2_5_vl_text qwen2_vl_text qwen3_vl_moe_text qwen3_vl_text mistral4"
)
ABOUT_ATTENTION = re.compile(
    "head|layer|window|attn|attention|scal[ae]|_dim|block|decoder|query|hidden_size|embd|alibi|kv_"
)
WINDOWS_ON = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 3}
DEEP = {"num_hidden_layers": 7}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN |= {"mscale": 0.7, "mscale_all_dim": 0.7}
# Each is tried where the family has its first key.
CHANGES = [
    {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0},
    {"attention_multiplier": 0.3},
    {"qk_nope_head_dim": 32, "rope_scaling": YARN},
    {"sliding_window": None},
    {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"]}
    | {"num_hidden_layers": 2, "use_sliding_window": True},
    {"num_kv_shared_layers": 2, "num_hidden_layers": 8},
    {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2, "num_hidden_layers": 2},
    {"new_decoder_architecture": True, "num_kv_heads": 2},
    {"layer_types": None, "sliding_window_pattern": 3, **DEEP},
    {"layer_types": None, "full_attention_interval": 3, **DEEP},
    {"global_attn_every_n_layers": 2, **DEEP},
    {"no_rope_layer_interval": 3, **WINDOWS_ON, **DEEP},
]
# The keys of files that older code wrote, which transformers reads and no longer writes.
OLDER_KEYS = {
    "kimi_linear": {"linear_attn_config": {"full_attn_layers": [1, 4], "kda_layers": [2, 3, 5]}},
    "nemotron_h": {"hybrid_override_pattern": "M*-*", "num_hidden_layers": 4},
}
# These are tried on every family, whether or not its code reads them.
STRAY = [
    {"sliding_window": WINDOW},
    {"head_dim": 48},
    {"num_key_value_heads": 1},
    {"is_causal": False},
]
# It scales its queries within its own attention, before the product.
SCALES_QUERIES = ("xglm",)


@functools.cache
def _import_text(text):
    tool = COMMANDS / "kvx-gen"
    command = [tool, "--preset=f16", "--model=/dev/stdin", "--emit=spec"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return _geometry(done.stdout) if done.returncode == 0 else done.stderr


def _geometry(spec):
    def settings(line):
        found = {name: float(value) for name, value in re.findall(r"(\w+) (\d[\d.e+-]*)", line)}
        if sinks := re.search(r"sinks( false)?", line):
            found["sinks"] = not sinks[1]
        return found | ({"none": True} if line == "none" else {})

    model = {"sliding_window": 0, "chunk": 0, "softcap": 0, "sinks": False}
    line = re.search(r"kvx\.model (.*)", spec)[1]
    model |= settings(line) | {"latent": "latent" in line}
    layers = [dict(model) for _ in range(int(model["layers"]))]
    ranges = r"kvx\.layers (\d+)(?: to (\d+))?(?: step (\d+))? \{\s*kvx\.attention (.*)"
    for first, last, step, line in re.findall(ranges, spec):
        for layer in layers[int(first) : int(last or first) + 1 : int(step or 1)]:
            layer.update(settings(line))
    for layer in layers:
        layer.setdefault("value_dim", layer["head_dim"])
        # A spec holds 32 bits.
        layer["scale"] = torch.tensor(layer.get("scale", layer["head_dim"] ** -0.5)).item()
    return [layer for layer in layers if "none" not in layer]


def imported(file):
    """Each cached layer's geometry, or the text of the refusal."""
    return _import_text(json.dumps(file, sort_keys=True))


def loaded(file, folder):
    (folder / "config.json").write_text(json.dumps(file))
    try:
        return AutoConfig.from_pretrained(folder)
    except Exception as error:
        raise CannotBuild(f"transformers refuses the file: {error!r}") from error


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def text_part(file):
    return file.get("text_config") or file


def sparse_file(model_type, /, **changes):
    """It has only the keys that make the model small, so the rest have their defaults."""
    return {"model_type": model_type, **tiny_settings(model_type, **changes)}


def assert_agrees(layers, model, model_type):
    prompt, step = observe(model)
    for attention in prompt:
        queries, keys = attention.visible.shape[-2:]  # Gemma 4's last layers may have fewer queries
        assert not attention.visible.triu(1 + keys - queries).any(), "it is not causal"
    assert len(layers) == len(step)
    # Some families apply their sinks after the softmax, and then in every layer.
    sinks = [attention.has_sink_column for attention in step]
    if not any(sinks) and any(name.endswith("sinks") for name, _ in model.named_parameters()):
        sinks = [True] * len(step)
    for layer, attention, has_sinks in zip(layers, step, sinks):
        heads, _, head_dim = attention.queries.shape
        geometry = {"q_heads": heads, "kv_heads": attention.kv_heads, "head_dim": head_dim}
        geometry |= {"value_dim": attention.value_dim, "sinks": has_sinks}
        if layer["latent"]:
            config = model.config.get_text_config()
            geometry |= {"head_dim": config.qk_rope_head_dim, "value_dim": config.kv_lora_rank}
            geometry["kv_heads"] = 1
        assert {name: layer[name] for name in geometry} == geometry
        seen = int(min(layer["sliding_window"] or PROMPT + 1, PROMPT + 1))
        if layer["chunk"]:
            seen = PROMPT % int(layer["chunk"]) + 1
        assert attention.visible[:, -1].sum(-1).tolist() == [seen] * heads
        logits = layer["scale"] * (attention.queries @ attention.keys.mT)[:, -1, -seen:]
        if model_type in SCALES_QUERIES:
            logits *= head_dim**0.5
        if layer["softcap"]:
            logits = layer["softcap"] * torch.tanh(logits / layer["softcap"])
        real = attention.logits[:, -1, -seen:]
        torch.testing.assert_close(logits.log_softmax(-1), real.log_softmax(-1), atol=1e-4, rtol=0)


def check(file, folder):
    """Whether the file imports, and its model could be run to agree."""
    layers = imported(file)
    if isinstance(layers, str):
        return False
    try:
        model = model_of(loaded(file, folder), "eager")
    except CannotBuild:
        return False
    try:
        assert_agrees(layers, model, file["model_type"])
    except AssertionError as error:
        raise AssertionError(f"{error}\nimported {layers}\nfrom {json.dumps(file)}") from error
    return True


def small_file(model_type, **changes):
    try:
        return saved(tiny_config(model_type, **changes))
    except CannotBuild as error:
        pytest.skip(str(error))


def test_the_popular_families_are_swept():
    assert set(POPULAR.split()) <= set(causal_model_types()) - REFUSED.keys()


@pytest.mark.parametrize("model_type", causal_model_types())
def test_a_saved_config_imports_or_gets_its_true_reason(model_type, tmp_path):
    file = small_file(model_type)
    result = imported(file)
    if model_type in REFUSED:
        assert re.search(REFUSED[model_type], str(result))
    elif isinstance(result, str):
        assert "a family that it does not know" in result and model_type not in POPULAR.split()
    elif not check(file, tmp_path):
        pytest.skip("it imports, but its model cannot be built small")


@pytest.mark.parametrize("model_type", sorted(set(causal_model_types()) - REFUSED.keys()))
def test_changed_settings_are_followed_or_refused(model_type, tmp_path):
    own = text_part(small_file(model_type))
    windows = {key: value for key, value in WINDOWS_ON.items() if key in own}
    usual = [{}, DEEP | windows] if "sliding_window" in own or "layer_types" in own else [{}]
    flips = [
        {key: not value}
        for key, value in own.items()
        if isinstance(value, bool) and ABOUT_ATTENTION.search(key) and "bias" not in key
    ]
    applicable = [changes for changes in CHANGES if next(iter(changes)) in own]
    base = OLDER_KEYS.get(model_type, {})
    if isinstance(imported(sparse_file(model_type, **base)), str):
        base = own  # kvx has no default for its list of layers
    ran = [
        check(sparse_file(model_type, **base | changes), tmp_path)
        for changes in [*usual, *flips, *applicable, *STRAY]
    ]
    if not any(ran):
        pytest.skip("no small model of it both imports and runs")
    if model_type in POPULAR.split() and "sliding_window" in own and "layers_block_type" not in own:
        assert all(ran[: len(usual)])


def left_out(file):
    """The file without each of its keys about attention."""
    for key in filter(ABOUT_ATTENTION.search, text_part(file)):
        shorter = copy.deepcopy(file)
        del text_part(shorter)[key]
        yield shorter


@pytest.mark.parametrize(
    "model_type",
    sorted(
        {*causal_model_types(), *TEXT_TYPES.split()} & set(CONFIG_MAPPING.keys()) - REFUSED.keys()
    ),
)
def test_a_key_left_out_has_transformers_default(model_type, tmp_path):
    """The other tests hold a whole file to the model; this holds a shorter one to the whole."""
    full_size = {"model_type": model_type}
    whole = saved(loaded(full_size, tmp_path))
    if "use_sliding_window" in text_part(whole):
        full_size |= {"use_sliding_window": True, "num_hidden_layers": 96}
    files = [*left_out(saved(loaded(full_size, tmp_path))), *left_out(small_file(model_type))]
    # Nested, even the sizes have defaults.
    nested = [] if "text_config" in whole else [{"model_type": model_type}, full_size]
    compared = 0
    for file, given in [
        *((file, file) for file in files),
        *((f, {"text_config": f}) for f in nested),
    ]:
        result = imported(given)
        if isinstance(result, str):
            continue
        try:
            completed = saved(loaded(file, tmp_path))
        except CannotBuild:
            continue
        assert result == imported(completed), json.dumps(given)
        compared += 1
    if not compared:
        pytest.skip("it is refused whichever key is left out")
