#include <nlohmann/json.hpp>

#include "tests/import/fixture.h"

namespace kvx {
namespace {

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

TEST_F(ConfigTest, ReadsHeadsAndType) {
  EXPECT_EQ(summary(config()), "4 8/8 64/64 f16");
  EXPECT_EQ(summary(config(R"("num_key_value_heads": 2, "head_dim": 100, "dtype": "bfloat16")")),
            "4 8/2 100/100 bf16");
  EXPECT_EQ(summary(config(R"("torch_dtype": "bfloat16", "dtype": null)")), "4 8/8 64/64 bf16");
  EXPECT_EQ(summary(config(R"("torch_dtype": "float32")")), "4 8/8 64/64 f16");
  EXPECT_EQ(summary(R"({"n_layer": 2, "n_head": 3, "n_embd": 96})"), "2 3/3 32/32 f16");
}

TEST_F(ConfigTest, MultiQueryHasOneKvHeadOnlyInTheOldArchitecture) {
  const std::string falcon = R"("multi_query": true, "num_kv_heads": 4)";
  EXPECT_EQ(modelOf(config(falcon)).kvHeads, 1);
  EXPECT_EQ(modelOf(config(falcon + R"(, "new_decoder_architecture": true)")).kvHeads, 4);
  EXPECT_EQ(modelOf(config(R"("multi_query_attention": true, "multi_query_group_num": 2)")).kvHeads,
            2);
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
  EXPECT_THAT(with(R"(, "use_sliding_window": true, "max_window_layers": 3)"),
              ElementsAre(0, 0, 0, 9));
  EXPECT_THAT(with(R"(, "model_type": "gemma2")"), ElementsAre(9, 0, 9, 0));
  EXPECT_THAT(with(R"(, "sliding_window_pattern": 3)"), ElementsAre(9, 9, 0, 9));
  EXPECT_THAT(with(R"(, "sliding_window_pattern": "LLLG")"), ElementsAre(9, 9, 9, 0));
  EXPECT_THAT(with(R"(, "layer_types": ["full_attention", "linear_attention", "sliding_attention",
                                        "conv"])"),
              ElementsAre(0, 9));
}

TEST_F(ConfigTest, LeavesOutLayersWithoutACache) {
  for (const char* members :
       {R"("full_attention_interval": 2)", R"("attn_layer_period": 3, "attn_layer_offset": 0)",
        R"("hybrid_override_pattern": "M*-*")", R"("attn_layer_indices": [0, 2])",
        R"("num_kv_shared_layers": 2)"}) {
    EXPECT_EQ(modelOf(config(members)).layers.size(), 2) << members;
  }
  EXPECT_THAT(summary(config(R"("attn_layer_indices": [])")), HasSubstr("no layer"));
}

TEST_F(ConfigTest, ReadsScalesCapsAndSinks) {
  EXPECT_EQ(modelOf(config()).layers[0], Attention{});
  EXPECT_EQ(lastScale(config(R"("query_pre_attn_scalar": 16)")), 0.25F);
  EXPECT_EQ(lastScale(config(R"("attention_multiplier": 0.5)")), 0.5F);
  EXPECT_EQ(lastScale(config(R"("scale_attn_weights": false)")), 1);
  EXPECT_EQ(lastScale(config(R"("scale_attn_by_inverse_layer_idx": true)")), 0.125F / 4);
  EXPECT_EQ(modelOf(config(R"("attn_logit_softcapping": 30.0)")).layers[0].softcap, 30);
  EXPECT_TRUE(modelOf(config(R"("model_type": "gpt_oss")")).sinks);
}

TEST_F(ConfigTest, LatentAttentionIsExpanded) {
  const std::string latent = config(R"("qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
      "v_head_dim": 128, "head_dim": 64, "num_key_value_heads": 1,
      "rope_scaling": {"factor": 40, "mscale_all_dim": 0.707})");
  EXPECT_EQ(summary(latent), "4 8/8 192/128 f16");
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
  EXPECT_THAT(summary(config(R"("attention_chunk_size": 8)")), HasSubstr("uses chunked attention"));
  EXPECT_THAT(summary(config(R"("global_head_dim": 512)")), HasSubstr("'global_head_dim'"));
}

TEST_F(ConfigTest, RefusesWhatIsNoConfig) {
  EXPECT_THAT(summary(""), HasSubstr("neither GGUF nor valid JSON"));
  EXPECT_THAT(summary("{\n\"a\": 1,\n}"), HasSubstr("line 3, column 1"));
  EXPECT_THAT(summary("[]"), HasSubstr("not an object"));
  EXPECT_THAT(summary("{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}"),
              HasSubstr("limit of 32"));
  EXPECT_THAT(summaryOfFile("/dev/zero"), HasSubstr("limit of 16 MiB"));
  EXPECT_THAT(summaryOfFile(folder_), HasSubstr("config.json: No such file"));
}

}  // namespace
}  // namespace kvx
