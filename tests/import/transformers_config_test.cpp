#include <nlohmann/json.hpp>
#include <set>

#include "dsl/shipped.h"
#include "tests/import/fixture.h"

namespace kvx {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using ConfigTest = ImportTest;

// A small model with these members added or replaced.
std::string config(const std::string& members = "") {
  nlohmann::json json = {
      {"num_hidden_layers", 4}, {"num_attention_heads", 8}, {"hidden_size", 512}};
  json.update(nlohmann::json::parse("{" + members + "}"));
  return json.dump(2);
}

std::string family(const std::string& type, const std::string& members = "") {
  return config(R"("model_type": ")" + type + (members.empty() ? "\"" : "\", ") + members);
}

TEST_F(ConfigTest, ReadsHeadsAndType) {
  EXPECT_EQ(summary(config()), "4 8/8 64/64 f16");
  EXPECT_EQ(summary(config(R"("num_key_value_heads": 2, "head_dim": 100, "dtype": "bfloat16")")),
            "4 8/2 100/100 bf16");
  EXPECT_EQ(summary(config(R"("torch_dtype": "bfloat16", "dtype": null)")), "4 8/8 64/64 bf16");
  EXPECT_EQ(summary(config(R"("torch_dtype": "float32")")), "4 8/8 64/64 f16");
  EXPECT_EQ(summary(R"({"n_layer": 2, "n_head": 3, "n_embd": 96})"), "2 3/3 32/32 f16");
}

TEST_F(ConfigTest, MultiQueryHasOneKvHeadOnlyInTheOldArchitecture) {
  EXPECT_EQ(firstOf(family("falcon", R"("num_kv_heads": 4)")).kvHeads, 1);
  EXPECT_EQ(
      firstOf(family("falcon", R"("num_kv_heads": 4, "new_decoder_architecture": true)")).kvHeads,
      4);
  EXPECT_EQ(firstOf(family("RefinedWebModel", R"("multi_query": true)")).kvHeads, 1);
  EXPECT_EQ(
      firstOf(family("chatglm", R"("multi_query_attention": true, "multi_query_group_num": 2)"))
          .kvHeads,
      2);
  EXPECT_EQ(summary(R"({"model_type": "dbrx", "n_layers": 2, "n_heads": 8, "d_model": 512,
                        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8}})"),
            "2 8/2 64/64 f16");
}

TEST_F(ConfigTest, ANestedConfigHasItsFamilysDefaultsAndTheOuterType) {
  EXPECT_EQ(summary(R"({"torch_dtype": "bfloat16", "vision_config": {"num_attention_heads": 3},
                        "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 5}})"),
            "5 8/4 256/256 bf16");
}

TEST_F(ConfigTest, ReadsWindows) {
  const auto with = [&](const std::string& members) {
    return windows(config(R"("sliding_window": 9)" + members));
  };
  EXPECT_THAT(with(""), ElementsAre(9, 9, 9, 9));
  EXPECT_THAT(with(R"(, "use_sliding_window": false)"), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(with(R"(, "model_type": "gemma2")"), ElementsAre(9, 0, 9, 0));
  EXPECT_THAT(with(R"(, "sliding_window_pattern": 3)"), ElementsAre(9, 9, 0, 9));
  EXPECT_THAT(with(R"(, "sliding_window_pattern": "LLLG")"), ElementsAre(9, 9, 9, 0));
  EXPECT_THAT(with(R"(, "layer_types": ["full_attention", "linear_attention", "sliding_attention",
                                        "conv"])"),
              ElementsAre(0, 9));
}

TEST_F(ConfigTest, MistralHasAWindowUnlessItIsNull) {
  EXPECT_THAT(windows(family("mistral")), ElementsAre(4096, 4096, 4096, 4096));
  EXPECT_THAT(windows(family("mistral", R"("sliding_window": null)")), Each(0));
}

TEST_F(ConfigTest, QwenSlidesOnlyWhenSwitchedOnAndEachKindInItsOwnLayers) {
  const std::string off = R"("sliding_window": 9, "max_window_layers": 2)";
  const std::string on = off + R"(, "use_sliding_window": true)";
  EXPECT_THAT(windows(family("qwen2", off)), ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(windows(family("qwen2", on)), ElementsAre(0, 0, 9, 9));
  EXPECT_THAT(windows(family("qwen2_moe", on)), ElementsAre(9, 0, 0, 0));
  EXPECT_THAT(windows(family("qwen3_moe", on)), ElementsAre(9, 9, 9, 9));
}

TEST_F(ConfigTest, GptNeoHasNoScaleAndAWindowOnAlternateLayers) {
  const std::string neo =
      R"({"model_type": "gpt_neo", "num_layers": 4, "num_heads": 8, "hidden_size": 512)";
  EXPECT_THAT(windows(neo + "}"), ElementsAre(0, 256, 0, 256));
  EXPECT_EQ(lastScale(neo + "}"), 1);
  EXPECT_THAT(windows(neo + R"(, "attention_types": [[["local"], 3], [["global"], 1]]})"),
              ElementsAre(256, 256, 256, 0));
  EXPECT_THAT(summary(neo + R"(, "attention_types": [[["local"], 99999999999]]})"),
              HasSubstr("each of the 4 layers"));
}

TEST_F(ConfigTest, LayersWithoutACacheKeepTheirNumbers) {
  for (
      const auto& [type, members] : std::vector<std::pair<std::string, std::string>>{
          {"qwen3_next", R"("full_attention_interval": 2)"},
          {"jamba", R"("attn_layer_period": 3, "attn_layer_offset": 0)"},
          {"nemotron_h", R"("hybrid_override_pattern": "M*-*")"},
          {"bamba", R"("attn_layer_indices": [0, 2])"},
          {"gemma3n_text", R"("num_kv_shared_layers": 2)"},
          {"kimi_linear",
           R"("linear_attn_config": {"full_attn_layers": [1, 4], "kda_layers": [2, 3], "head_dim": 128})"}}) {
    EXPECT_EQ(modelOf(family(type, members)).layers.size(), 4) << type;
    EXPECT_EQ(windows(family(type, members)).size(), 2) << type;
  }
  EXPECT_THAT(layersOf(family("nemotron_h", R"("hybrid_override_pattern": "M*-*")")),
              ElementsAre("-", "8/8 128/128", "-", "8/8 128/128"));
  EXPECT_EQ(windows(family("recurrent_gemma", R"("num_hidden_layers": 26)")), std::vector(8, 2048));
  EXPECT_THAT(summary(family("bamba")), HasSubstr("no layer"));
  EXPECT_THAT(summary(family("nemotron_h")), HasSubstr("'layers_block_type' is missing"));
}

TEST_F(ConfigTest, Llama4HasChunksWhereItHasRope) {
  const char* full = "8/8 128/128";
  const char* chunked = "8/8 128/128 chunk 8192";
  EXPECT_THAT(layersOf(family("llama4_text", R"("no_rope_layers": [])")),
              ElementsAre(chunked, chunked, chunked, full));
  EXPECT_THAT(layersOf(family("llama4_text", R"("no_rope_layers": [0, 1, 0, 1])")),
              ElementsAre(full, chunked, full, chunked));
  EXPECT_THAT(layersOf(family("llama4_text", R"("attention_chunk_size": null)")), Each(full));
}

TEST_F(ConfigTest, Gemma4sFullLayersHaveOtherHeads) {
  const auto last = [&](const std::string& members) {
    return layersOf(family("gemma4_text", members)).back();
  };
  EXPECT_EQ(layersOf(family("gemma4_text")).front(), "8/4 256/256 window 512");
  EXPECT_EQ(last(R"("num_global_key_value_heads": 2)"), "8/4 512/512");
  EXPECT_EQ(last(R"("num_global_key_value_heads": 2, "attention_k_eq_v": true)"), "8/2 512/512");
  EXPECT_EQ(last(R"("per_layer_config": {"03": {"num_key_value_heads": 1}})"), "8/1 256/256");
  EXPECT_THAT(summary(family("gemma4_text", R"("per_layer_config": {"4": {}})")),
              HasSubstr("'per_layer_config.4' is no layer's number"));
  EXPECT_THAT(summary(family("gemma4_text", R"("per_layer_config": {"1": {"skip": true}})")),
              HasSubstr("'per_layer_config.1.skip' is true"));
}

TEST_F(ConfigTest, MimoHasSinksAndMoreHeadsWhereItSlides) {
  const char* full = "8/4 192/128";
  const char* sliding = "8/8 192/128 window 128 sinks";
  EXPECT_THAT(
      layersOf(family("mimo_v2_flash", R"("attention_chunk_size": 128, "sliding_window": 128)")),
      ElementsAre(full, sliding, sliding, sliding));
  EXPECT_THAT(layersOf(family("mimo_v2_flash", R"("hybrid_layer_pattern": [0, 0, 1, 0],
      "swa_num_key_value_heads": 2, "add_swa_attention_sink_bias": false, "sliding_window": 128)")),
              ElementsAre(full, full, "8/2 192/128 window 128", full));
  EXPECT_THAT(summary(family("mimo_v2_flash")), HasSubstr("'sliding_window' is missing"));
}

TEST_F(ConfigTest, WhatKvxCannotServeGetsItsTrueReason) {
  EXPECT_THAT(summary(family("mamba2", R"("num_heads": 8, "head_dim": 64)")),
              HasSubstr("no layer"));
  EXPECT_THAT(summary(family("bert")), HasSubstr("bidirectional attention"));
  EXPECT_EQ(summary(family("bert", R"("is_decoder": true)")), "4 8/8 64/64 f16");
  EXPECT_THAT(summary(family("llama", R"("is_causal": false)")), HasSubstr("bidirectional"));
  EXPECT_THAT(summary(family("gemma4_text", R"("use_bidirectional_attention": "all")")),
              HasSubstr("bidirectional"));
  for (const char* type : {"deepseek_v32", "glm_moe_dsa", "deepseek_v3", "mystery"}) {
    EXPECT_THAT(summary(family(type, R"("index_topk": 2048)")),
                HasSubstr("the tokens that an indexer selects ('index_topk' is 2048)"))
        << type;
  }
}

TEST_F(ConfigTest, AnUnknownFamilyImportsOnlyIfItIsOrdinary) {
  EXPECT_EQ(summary(family("mystery", R"("architectures": ["MysteryForCausalLM"],
      "num_key_value_heads": 2, "attention_bias": true, "rope_theta": 1e4, "num_local_experts": 8,
      "sliding_window": 9, "use_sliding_window": false, "max_window_layers": 2, "attn_odd": null)")),
            "4 8/2 64/64 f16");
  for (const auto& [key, value] : std::vector<std::pair<std::string, std::string>>{
           {"sliding_window", "9"},
           {"window_size", "9"},
           {"attention_multiplier", "0.5"},
           {"softmax_scale", "0.5"},
           {"kv_lora_rank", "512"},
           {"mamba_d_state", "16"},
           {"type_vocab_size", "2"},
           {"num_loops", "2"},
           {"use_sinks", "true"},
           {"use_mla", "true"},
           {"use_sliding_window", "true"},
           {"flash_attn_window", "512"},
           {"rope_local_window", "512"},
           {"normalize_attention_scores", "false"},
           {"norm_attention_scale", "0.5"},
           {"qk_norm_scale", "12"},
           {"scaling", "0.1"},
           {"scale_attn_weights", "false"},
           {"architectures", R"(["MysteryForMaskedLM"])"},
           {"layer_types", R"(["conv", "conv", "conv", "full_attention"])"}}) {
    EXPECT_THAT(
        summary(family("mystery", llvm::formatv("\"{0}\": {1}", key, value))),
        AllOf(HasSubstr("'" + key + "' is"), HasSubstr("'mystery', a family that it does not know"),
              HasSubstr("--layers, --q-heads, --kv-heads, --head-dim")));
  }
}

TEST_F(ConfigTest, AKeyThatAKnownFamilyDoesNotReadIsRefused) {
  EXPECT_THAT(summary(family("llama", R"("sliding_window": 9)")),
              HasSubstr("'sliding_window' is 9, and kvx does not understand"));
  EXPECT_THAT(summary(family("opt", R"("num_key_value_heads": 2)")),
              HasSubstr("'num_key_value_heads' is 2"));
  EXPECT_THAT(summary(family("llama", R"("attn_config": {"odd": 1})")),
              HasSubstr("'attn_config.odd' is 1"));
  EXPECT_THAT(summary(family("gpt2", R"("n_layer": 2)")),
              HasSubstr("'n_layer' is 2, but 'num_hidden_layers' is 4"));
}

TEST_F(ConfigTest, KeysThatChangeNothingAreAccepted) {
  for (const char* type : {"llama", "mystery"}) {
    EXPECT_EQ(summary(family(type, R"("rope_scaling": {"factor": 2}, "routed_scaling_factor": 2,
        "moe_router_logit_softcapping": 30,
        "final_logit_softcapping": 30, "add_classification_head": false, "medusa_num_heads": 5,
        "local_rank": 0, "global_rank": 0, "rm_head": false, "kv_cache_quantization": false,
        "attention_sink": false, "num_heads": 8, "kv_channels": 64, "v_head_dim": 64)")),
              "4 8/8 64/64 f16");
  }
}

TEST_F(ConfigTest, ASynonymMustAgree) {
  EXPECT_THAT(summary(family("llama", R"("num_heads": 4)")), HasSubstr("'num_heads' is 4"));
  EXPECT_THAT(summary(family("llama", R"("v_head_dim": 32)")), HasSubstr("'v_head_dim' is 32"));
  EXPECT_THAT(summary(family("gpt_oss", R"("attention_sink": false)")),
              HasSubstr("'attention_sink' is false"));
}

TEST_F(ConfigTest, LatentAttentionMayBeSwitchedOff) {
  const std::string off = family("deepseek_v2", R"("use_mla": false, "num_key_value_heads": 2,
      "v_head_dim": 0, "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1})");
  EXPECT_EQ(summary(off), "4 8/2 64/64 f16");
  EXPECT_EQ(firstOf(off).scale, std::nullopt);
  EXPECT_EQ(summary(family("deepseek_v2", R"("use_mla": true)")), "4 8/1 64/512 f16");
  EXPECT_THAT(summary(family("minicpm3", R"("use_mla": false)")), HasSubstr("'use_mla' is false"));
}

TEST_F(ConfigTest, TheOuterTypeCountsToo) {
  const auto within = [&](const std::string& type, const std::string& members) {
    return summary(family(type, R"("text_config": {"model_type": "gemma")" + members + "}"));
  };
  const std::string bidirectional = R"(, "use_bidirectional_attention": true)";
  EXPECT_EQ(within("paligemma", ""), "28 16/16 256/256 f16");
  EXPECT_EQ(within("paligemma", bidirectional), "28 16/16 256/256 f16");
  EXPECT_THAT(within("llava", bidirectional), HasSubstr("bidirectional attention"));
  EXPECT_THAT(within("mllama", ""), HasSubstr("cross-attention"));
}

TEST_F(ConfigTest, ReadsScalesCapsAndSinks) {
  EXPECT_EQ(firstOf(config()), (Attention{.qHeads = 8, .kvHeads = 8, .headDim = 64}));
  EXPECT_EQ(lastScale(config(R"("query_pre_attn_scalar": 16)")), 0.25F);
  EXPECT_EQ(lastScale(config(R"("attention_multiplier": 0.5)")), 0.5F);
  EXPECT_EQ(lastScale(family("gpt2", R"("scale_attn_weights": false)")), 1);
  EXPECT_EQ(lastScale(family("gpt2", R"("scale_attn_by_inverse_layer_idx": true)")), 0.125F / 4);
  EXPECT_EQ(firstOf(config(R"("attn_logit_softcapping": 30.0)")).softcap, 30);
  EXPECT_TRUE(firstOf(config(R"("model_type": "gpt_oss")")).sinks);
}

TEST_F(ConfigTest, LatentAttentionKeepsItsLatent) {
  const std::string latent =
      family("deepseek_v2", R"("qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
      "v_head_dim": 128, "head_dim": 64, "num_key_value_heads": 1, "kv_lora_rank": 256,
      "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 0.707})");
  EXPECT_EQ(summary(latent), "4 8/1 64/256 f16");
  EXPECT_TRUE(modelOf(latent).isLatent);
  EXPECT_FLOAT_EQ(lastScale(family("deepseek_v3", R"("qk_nope_head_dim": 192)")), 0.0625F);
  EXPECT_NEAR(lastScale(latent), 0.11472, 5e-6);
}

TEST_F(ConfigTest, ReadsAsPeopleSaveIt) {
  EXPECT_EQ(
      summary("\xEF\xBB\xBF{\r\n\"n_layer\": 2.0, // two\r\n\"n_head\": 3, \"n_embd\": 96,\r\n"
              "\"head_dim\": null, \"text_config\": null, \"limit\": [NaN, -Infinity]}\r\n"),
      "2 3/3 32/32 f16");
  write(config(), "config.json");
  EXPECT_EQ(summaryOfFile(folder_), "4 8/8 64/64 f16");
}

TEST_F(ConfigTest, InfinityMattersOnlyInAKeyThatIsRead) {
  const auto with = [&](const std::string& member) {
    return summary(
        "{\"n_layer\": 2, \"note\": \"\\\" NaN\", // \"\n\"n_head\": 3, \"n_embd\": 96,\n" +
        member + "}");
  };
  for (const std::string infinity : {"Infinity", R"({"__float__": "Infinity"})"}) {
    EXPECT_EQ(with(R"("time_step_limit": [0.0, )" + infinity + "]"), "2 3/3 32/32 f16");
    EXPECT_THAT(with(R"("sliding_window": )" + infinity),
                AllOf(HasSubstr("'sliding_window' must be"), HasSubstr("not Infinity (line 3)")));
  }
  EXPECT_THAT(with(R"("attention_multiplier": NaN)"), HasSubstr("a number, not NaN (line 3)"));
  EXPECT_THAT(with(R"("model_type": "NaN", "window": 1)"), HasSubstr("'NaN', a family"));
  EXPECT_THAT(with(R"("limit": Infinity, oops)"), HasSubstr("line 3, column 20"));
  std::string many;
  for (int i = 0; i < 4096; ++i) many += "NaN,";
  EXPECT_THAT(with(R"("limits": [)" + many + "NaN]"), HasSubstr("limit of 4096"));
}

TEST_F(ConfigTest, AStatedModelGivesEachLayer) {
  const auto stated = [](const std::string& members) {
    return R"({"kvx_model": 1, "q_heads": 4, "head_dim": 32)" + members + "}";
  };
  EXPECT_EQ(summary(stated(R"(, "kv_heads": null)")), "1 4/4 32/32 f16");
  const std::string whole =
      stated(R"(, "kv_heads": 2, "value_dim": 16, "dtype": "bf16", "sinks": true,
      "layers": [{"sliding_window": 8, "scale": 0.25, "softcap": 50}, null,
                 {"kv_heads": 1, "head_dim": 64, "sinks": false, "chunk": 9}])");
  EXPECT_EQ(summary(whole), "2 4/2 32/16 bf16");
  EXPECT_THAT(layersOf(whole), ElementsAre("4/2 32/16 window 8 sinks", "-", "4/1 64/16 chunk 9"));
  EXPECT_EQ(firstOf(whole).softcap, 50);
  EXPECT_EQ(firstOf(whole).scale, 0.25F);
  EXPECT_THAT(summary(R"({"kvx_model": 2})"), HasSubstr("has version 2"));
  EXPECT_THAT(summary(stated(R"(, "layers": [{"window": 8}])")),
              HasSubstr("'layers[0].window' is unknown"));
  EXPECT_THAT(summary(stated(R"(, "layers": [8])")), HasSubstr("'layers[0]' must be an object"));
  EXPECT_THAT(summary(stated(R"(, "dtype": "f32")")), HasSubstr("'dtype' must be f16 or bf16"));
}

// A misspelled field would be passed over, and a name in two rows would hide one of them.
TEST(FamilyTable, IsWellFormed) {
  const auto table = nlohmann::json::parse(shippedFamilies().front().text, nullptr, true, true);
  std::set<std::string> types, architectures;
  for (const auto& [name, row] : table["families"].items()) {
    EXPECT_TRUE(types.insert(name).second) << name;
    for (const auto& type : row.value("also", nlohmann::json::array())) {
      EXPECT_TRUE(types.insert(type).second) << type;
    }
    for (const auto& architecture : row.value("gguf", nlohmann::json::array())) {
      EXPECT_TRUE(architectures.insert(architecture).second) << architecture;
    }
    for (const auto& field : row.items()) {
      EXPECT_THAT(field.key(), testing::AnyOfArray({"like",
                                                    "also",
                                                    "size",
                                                    "reads",
                                                    "spells",
                                                    "ignores",
                                                    "layers",
                                                    "first",
                                                    "last",
                                                    "scale",
                                                    "scale_power",
                                                    "sinks",
                                                    "sliding_kv_heads_factor",
                                                    "attentions_per_layer",
                                                    "cache",
                                                    "refuse",
                                                    "shown_by",
                                                    "at_depth",
                                                    "without_mla",
                                                    "gguf",
                                                    "in_gguf"}))
          << name;
    }
    EXPECT_TRUE(table["bases"].contains(row.value("like", "any"))) << name;
    EXPECT_THAT(row.value("layers", "F"), testing::MatchesRegex("[FSC-]+|[?]")) << name;
  }
}

TEST_F(ConfigTest, ARefusalNamesTheFileAndTheKey) {
  const std::string path = write(config(R"("num_attention_heads": null)"));
  EXPECT_EQ(summaryOfFile(path), path + ": 'num_attention_heads' is missing");
  EXPECT_THAT(summary(R"({"text_config": {}})"), HasSubstr("'text_config.num_hidden_layers' is"));
  for (const char* value : {"\"8\"", "0", "-8", "8.5", "1e30", "[8]", "true"}) {
    EXPECT_THAT(summary(config(std::string("\"head_dim\": ") + value)),
                HasSubstr("'head_dim' must be a whole number"));
  }
  EXPECT_THAT(summary(config(R"("hidden_size": 100)")), HasSubstr("not a multiple of its 8 heads"));
  EXPECT_THAT(summary(config(R"("layer_types": ["conv"])")), HasSubstr("each of the 4 layers"));
  EXPECT_THAT(summary(config(R"("num_hidden_layers": 1, "layer_types": ["other"])")),
              HasSubstr("'layer_types' has 'other'"));
  EXPECT_THAT(summary(config(R"("alibi": true)")), HasSubstr("uses ALiBi"));
  EXPECT_THAT(summary(config(R"("attention_chunk_size": 8)")),
              HasSubstr("'attention_chunk_size' is 8"));
  EXPECT_THAT(summary(config(R"("global_head_dim": 512)")), HasSubstr("'global_head_dim'"));
}

TEST_F(ConfigTest, RefusesWhatIsNoConfig) {
  EXPECT_THAT(summary(""), HasSubstr("is not GGUF, and is empty"));
  EXPECT_THAT(summary("{\n\"a\": 1,\n}"), HasSubstr("line 3, column 1"));
  EXPECT_THAT(summary("[]"), HasSubstr("not an object"));
  EXPECT_THAT(summary("{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}"),
              HasSubstr("limit of 32"));
  EXPECT_THAT(summaryOfFile("/dev/zero"), HasSubstr("limit of 16 MiB"));
  EXPECT_THAT(summaryOfFile(folder_), HasSubstr("config.json: No such file"));
}

}  // namespace
}  // namespace kvx
