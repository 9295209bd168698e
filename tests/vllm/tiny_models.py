"""Random models, each with a feature of attention that changes what it predicts."""

import torch
import transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
WINDOWS = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gemma2": {
        **WINDOWS,
        "head_dim": 32,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
    },
    "granite_swa": {**WINDOWS, "attention_multiplier": 0.1},  # with sinks
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": 128,
        "block_dim": 128,
    },
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64},
    "gemma4_text": {
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 3,
        "layer_types": [*WINDOWS["layer_types"], "sliding_attention", *WINDOWS["layer_types"]],
        "sliding_window": 70,
        "head_dim": 32,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 16,
    },
    "llama4_text": {
        "attention_chunk_size": 256,
        "head_dim": 32,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "interleave_moe_layer_step": 3,
        "intermediate_size_mlp": 128,
    },
    "deepseek_v2": {"first_k_dense_replace": 2, "num_key_value_heads": 4, "num_experts_per_tok": 2},
}


def save(family, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 2, 6)
        elif family == "gemma4_text" and name.endswith("q_norm.weight"):  # its softmax's scale
            torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
    model.save_pretrained(folder)
    return str(folder)
