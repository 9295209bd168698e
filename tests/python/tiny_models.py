"""A tiny random model of any of transformers' causal model types.

Wherever a family allows, it has 4 query heads, 2 KV heads of 32 channels, and 2 layers. A family
whose layers slide by default has a window of 8.
"""

import contextlib
import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 256
WINDOW = 8
_MOST_PARAMETERS = 30_000_000

# Each value, and the settings that get it in the families that have them.
_SMALL_BY_VALUE = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (512, "max_position_embeddings n_positions n_ctx max_seq_len"),
    (128, "hidden_size_global"),
    (128, "hidden_size n_embd d_model emb_dim embedding_size input_embedding_size mamba_d_ssm"),
    (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth"),
    (2, "num_encoder_layers num_decoder_layers num_blocks"),
    (4, "num_attention_heads num_heads n_head n_heads attention_heads swa_num_attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (32, "head_dim v_head_dim swa_head_dim dim_head kv_channels"),
    (16, "qk_nope_head_dim qk_rope_head_dim rotary_dim"),
    (32, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank adapter_rank laurel_rank"),
    (64, "intermediate_size moe_intermediate_size shared_intermediate_size ffn_dim dff dim_ff"),
    (64, "shared_expert_intermediate_size moe_shared_expert_intermediate_size d_inner"),
    (64, "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size"),
    (64, "dense_intermediate_size intermediate_size_mlp"),
    # Every expert is used, so that a rounding error cannot change the routing.
    (2, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (1, "n_group topk_group num_expert_group n_groups o_groups n_shared_experts"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size"),
    (16, "mamba_chunk_size chunk_size hidden_size_per_layer_input"),
    (32, "mamba_d_head mamba_head_dim index_head_dim"),
    (32, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads"),
    (0, "pad_token_id"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    # Weights this large make attention uneven, and its result matter.
    (0.1, "initializer_range init_std"),
    (True, "is_decoder use_cache"),
    (False, "use_mamba_kernels"),
]
_SMALL = {name: value for value, names in _SMALL_BY_VALUE for name in names.split()}
_WINDOWS = ("sliding_window", "sliding_window_size", "window_size", "attention_window_size")
_MAMBA_THEN_ATTENTION = {"layer_types": ["mamba", "attention"]}
_GEMMA_4 = {"global_head_dim": 64}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
# What the rules above get wrong.
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"encoder_hash_byte_group_vocab": 256},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"max_window_layers": 1},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_hidden_layers": 5, "num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA_THEN_ATTENTION,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"attention_chunk_size": WINDOW},
    "longcat_flash": {"num_layers": 1, "head_dim": 16},
    "mamba2": {"num_heads": 8},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


class CannotBuild(Exception):  # noqa: N818
    """The model type cannot be built small, or cannot run with its own cache."""


def causal_model_types():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _depth(default):
    """The fewest layers that have one of each kind."""
    kinds = getattr(default, "layer_types", None) or [None]
    return max(2, *(kinds.index(kind) + 1 for kind in kinds))


def _small_settings(default, changes, is_text=True):
    parameters = inspect.signature(type(default).__init__).parameters
    names = {*parameters, *default.to_dict()} if is_text else {*parameters}
    settings = {name: _SMALL[name] for name in names & _SMALL.keys()}
    if "head_dim" not in parameters or "qk_nope_head_dim" in names:
        settings.pop("head_dim", None)  # it follows from the others
    if "qk_nope_head_dim" in names:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "num_hidden_layers" in settings:
        settings["num_hidden_layers"] = _depth(default)
    settings |= {name: WINDOW for name in _WINDOWS if name in names and getattr(default, name)}
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if isinstance(part, PretrainedConfig):
            is_text = name == "text_config"
            settings[name] = _small_settings(part, changes if is_text else {}, is_text)
            if part.model_type:
                settings[name]["model_type"] = part.model_type
    own = _OWN.get(default.model_type, {})
    return settings | own | ({} if "text_config" in settings else changes)


def tiny_settings(model_type, /, **changes):
    """The arguments of the config's class. A multimodal type's changes go to its text model."""
    try:
        return _small_settings(CONFIG_MAPPING[model_type](), changes)
    except Exception as error:
        raise CannotBuild(f"it has no default config: {error!r}") from error


def tiny_config(model_type, **changes):
    settings = tiny_settings(model_type, **changes)
    try:
        return CONFIG_MAPPING[model_type](**settings)
    except Exception as error:
        raise CannotBuild(f"its config refuses small settings: {error!r}") from error


def model_of(config, attn_implementation=None):
    """A seeded fp32 model, which has run a prompt and a step with its own cache."""
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    try:
        # A model that needs its weights' values to start cannot be measured first.
        with contextlib.suppress(NotImplementedError), torch.device("meta"):
            size = AutoModelForCausalLM.from_config(config, **options).num_parameters()
            if size > _MOST_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, **options).float().eval()
    except Exception as error:
        raise CannotBuild(f"it cannot be built small: {error!r}") from error
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", ".temp")):  # they start at 0, where they would hide a fault
            torch.nn.init.normal_(parameter, mean=1)
        # Gemma 4 leaves the softmax's scale to these weights, which begin as ones.
        if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
    ids = torch.arange(3, 7)[None]
    try:
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2)
    except Exception as error:
        raise CannotBuild(f"it cannot run with its own cache: {error!r}") from error
    return model


def tiny_model(model_type, attn_implementation=None, **changes):
    return model_of(tiny_config(model_type, **changes), attn_implementation)
