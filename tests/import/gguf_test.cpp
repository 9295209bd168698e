#include <algorithm>
#include <cstdint>
#include <map>
#include <random>

#include "tests/import/fixture.h"

namespace kvx {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using GgufTest = ImportTest;
using Entries = std::map<std::string, std::string>;

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string sized(const std::string& text) { return raw<std::uint64_t>(text.size()) + text; }

// Values, each after its type's number.
std::string u16(std::uint16_t value) { return raw(2) + raw(value); }
std::string u32(std::uint32_t value) { return raw(4) + raw(value); }
std::string f32(float value) { return raw(6) + raw(value); }
std::string text(const std::string& value) { return raw(8) + sized(value); }
std::string list(int type, std::uint64_t count, const std::string& items) {
  return raw(9) + raw(type) + raw(count) + items;
}
std::string i32s(std::initializer_list<int> values) {
  std::string items;
  for (const int value : values) items += raw(value);
  return list(5, values.size(), items);
}

// A small model with these entries added or replaced. "." stands for the architecture's prefix.
std::string gguf(Entries entries = {}, const std::string& architecture = "llama") {
  entries.insert({{"general.architecture", text(architecture)},
                  {"a.vocabulary", list(8, 2, sized("\xFF") + sized("token"))},
                  {"a.nested", list(9, 1, raw(0) + raw<std::uint64_t>(1) + "x")},
                  {".block_count", u32(4)},
                  {".embedding_length", u32(512)},
                  {".attention.head_count", u32(8)}});
  std::string bytes = "GGUF" + raw(3) + raw<std::uint64_t>(0) + raw<std::uint64_t>(entries.size());
  for (const auto& [key, value] : entries) {
    bytes += sized(key.starts_with('.') ? architecture + key : key);
    bytes += value;
  }
  return bytes;
}

TEST_F(GgufTest, ReadsHeadsAndType) {
  EXPECT_EQ(summary(gguf()), "4 8/8 64/64 f16");
  EXPECT_EQ(summary(gguf({{".attention.head_count_kv", u16(2)},
                          {".attention.key_length", u32(96)},
                          {".attention.value_length", u32(32)},
                          {"general.file_type", u32(32)}})),
            "4 8/2 96/32 bf16");
}

TEST_F(GgufTest, ReadsBigEndianFiles) {
  const auto big = [](auto number) {
    std::string bytes = raw(number);
    std::ranges::reverse(bytes);
    return bytes;
  };
  const auto word = [&](const std::string& word) { return big(word.size()) + word; };
  EXPECT_EQ(
      summary("GGUF" + big(3) + big(0UL) + big(4UL) + word("general.architecture") + big(8) +
              word("m") + word("m.block_count") + big(4) + big(2) + word("m.embedding_length") +
              big(4) + big(96) + word("m.attention.head_count") + big(4) + big(3)),
      "2 3/3 32/32 f16");
}

TEST_F(GgufTest, ReadsWindowsCapsAndSinks) {
  Entries entries{{".attention.sliding_window", u32(9)}, {".attn_logit_softcapping", f32(50)}};
  EXPECT_THAT(windows(gguf(entries)), ElementsAre(9, 9, 9, 9));
  EXPECT_THAT(windows(gguf(entries, "gemma2")), ElementsAre(9, 0, 9, 0));
  EXPECT_THAT(windows(gguf(entries, "afmoe")), ElementsAre(9, 9, 9, 0));
  EXPECT_THAT(windows(gguf(entries, "smallthinker")), ElementsAre(0, 9, 9, 9));
  EXPECT_EQ(firstOf(gguf(entries)).softcap, 50);
  EXPECT_TRUE(firstOf(gguf(entries, "gpt-oss")).sinks);
  entries[".attention.sliding_window_pattern"] = list(7, 4, {0, 1, 1, 0});
  EXPECT_THAT(windows(gguf(entries)), ElementsAre(0, 9, 9, 0));
}

TEST_F(GgufTest, AnotherToolsSpellingIsTheSameArchitecture) {
  const Entries entries{{".attention.sliding_window", u32(9)}};
  for (const char* name : {"gpt-oss", "gptoss", "gpt_oss", "GPT-OSS"}) {
    EXPECT_THAT(windows(gguf(entries, name)), ElementsAre(9, 0, 9, 0)) << name;
    EXPECT_TRUE(firstOf(gguf(entries, name)).sinks) << name;
  }
  for (const char* name : {"olmo2", "olmo3", "exaone-moe", "exaone_moe"}) {
    EXPECT_THAT(windows(gguf(entries, name)), ElementsAre(9, 9, 9, 0)) << name;
  }
  EXPECT_THAT(summary(gguf({}, "nomicbert")), HasSubstr("bidirectional"));
}

TEST_F(GgufTest, AKeyLeftOutHasLlamaCppsDefault) {
  EXPECT_EQ(firstOf(gguf({}, "gemma2")).window, 4096);
  EXPECT_EQ(firstOf(gguf({}, "gemma2")).softcap, 50);
  EXPECT_THAT(windows(gguf({}, "gemma3")), ElementsAre(0, 0, 0, 0));
  EXPECT_EQ(summary(gguf({{".ssm.state_size", u32(16)}}, "qwen35")), "1 8/8 64/64 f16");
  EXPECT_EQ(firstOf(gguf({}, "grok")).softcap, 30);
}

TEST_F(GgufTest, APeriodKeepsTheFamilysPhase) {
  const Entries entries{{".attention.sliding_window", u32(9)},
                        {".attention.sliding_window_pattern", u32(3)}};
  EXPECT_THAT(windows(gguf(entries, "gemma3")), ElementsAre(9, 9, 0, 9));
  EXPECT_THAT(windows(gguf(entries, "laguna")), ElementsAre(0, 9, 9, 0));
  EXPECT_THAT(summary(gguf({{".attention.sliding_window", u32(9)}}, "step35")),
              HasSubstr("'step35.attention.sliding_window_pattern' is missing"));
}

TEST_F(GgufTest, AnUnknownArchitectureImportsOnlyIfItIsOrdinary) {
  EXPECT_EQ(summary(gguf({{".attention.layer_norm_rms_epsilon", f32(1e-5F)},
                          {".attention.sliding_window", u32(0)},
                          {".rope.scaling.attn_factor", f32(1)}},
                         "mystery")),
            "4 8/8 64/64 f16");
  for (const std::string key :
       {".attention.sliding_window", ".attention.kv_lora_rank", ".attention.odd", ".ssm.state_size",
        ".full_attention_interval", ".num_loops", ".pooling_type"}) {
    EXPECT_THAT(summary(gguf({{key, u32(2)}}, "mystery")),
                AllOf(HasSubstr("'mystery" + key + "' is 2"), HasSubstr("--q-heads")));
  }
  EXPECT_THAT(summary(gguf({{".attention.odd", u32(2)}})), HasSubstr("'llama.attention.odd' is 2"));
}

TEST_F(GgufTest, Llama4HasChunksUnlessTheyAreSwitchedOff) {
  const char* chunked = "8/8 64/64 chunk 8192";
  EXPECT_THAT(layersOf(gguf({}, "llama4")), ElementsAre(chunked, chunked, chunked, "8/8 64/64"));
  EXPECT_THAT(windows(gguf({{".attention.sliding_window", u32(0)}}, "llama4")), testing::Each(0));
}

TEST_F(GgufTest, LayersHaveTheirOwnHeads) {
  Entries entries{{".attention.head_count_kv", i32s({4, 1, 4, 1})},
                  {".attention.sliding_window", u32(9)},
                  {".attention.sliding_window_pattern", list(7, 4, {1, 0, 1, 0})}};
  const char* sliding = "8/4 64/64 window 9 sinks";
  EXPECT_THAT(layersOf(gguf(entries, "mimo2")),
              ElementsAre(sliding, "8/1 64/64", sliding, "8/1 64/64"));
  for (const std::string side : {"key", "value"}) {
    entries[".attention." + side + "_length"] = u32(512);
    entries[".attention." + side + "_length_swa"] = u32(256);
  }
  entries[".attention.shared_kv_layers"] = u32(2);
  EXPECT_THAT(layersOf(gguf(entries, "gemma4")),
              ElementsAre("8/4 256/256 window 9", "8/1 512/512", "-", "-"));
  EXPECT_EQ(lastScale(gguf(entries, "gemma4")), 1);
}

TEST_F(GgufTest, RefusesOtherKindsOfAttention) {
  EXPECT_THAT(summary(gguf({{".attention.indexer.top_k", u32(2048)}}, "deepseek2")),
              HasSubstr("sparse attention"));
  EXPECT_THAT(summary(gguf({}, "refact")), HasSubstr("ALiBi"));
  EXPECT_THAT(summary(gguf({{".block_count", u32(40)}}, "baichuan")), HasSubstr("ALiBi"));
  EXPECT_EQ(summary(gguf({{".block_count", u32(32)}}, "baichuan")), "32 8/8 64/64 f16");
  EXPECT_THAT(summary(gguf({{".attention.relative_buckets_count", u32(32)}}, "t5")),
              HasSubstr("relative position biases"));
  EXPECT_THAT(summary(gguf({{".attention.causal", raw(7) + raw(false)}})),
              HasSubstr("bidirectional"));
}

TEST_F(GgufTest, ReadsScales) {
  EXPECT_EQ(lastScale(gguf({{".attention.scale", f32(0.5F)}})), 0.5F);
  EXPECT_EQ(
      lastScale(gguf({{".block_count", u32(62)}, {".attention.key_length", u32(16)}}, "gemma3")),
      0.125F);
}

TEST_F(GgufTest, LatentAttentionKeepsItsLatent) {
  const std::string latent = gguf({{".attention.kv_lora_rank", u32(512)},
                                   {".attention.head_count_kv", u32(1)},
                                   {".attention.key_length", u32(576)},
                                   {".attention.value_length", u32(512)},
                                   {".attention.key_length_mla", u32(192)},
                                   {".attention.value_length_mla", u32(128)},
                                   {".rope.dimension_count", u32(64)},
                                   {".rope.scaling.factor", f32(40)},
                                   {".rope.scaling.yarn_log_multiplier", f32(0.0707F)}},
                                  "deepseek2");
  EXPECT_EQ(summary(latent), "4 8/1 64/512 f16");
  EXPECT_TRUE(modelOf(latent).isLatent);
  EXPECT_NEAR(lastScale(latent), 0.11472, 5e-6);
}

TEST_F(GgufTest, LeavesOutLayersWithoutACache) {
  EXPECT_EQ(summary(gguf({{".attention.head_count_kv", i32s({0, 2, 0, 2})}})), "2 8/2 64/64 f16");
  EXPECT_EQ(summary(gguf({{".full_attention_interval", u32(2)}}, "qwen3next")), "2 8/8 64/64 f16");
  EXPECT_EQ(summary(gguf({{".attention.recurrent_layers", list(7, 4, {0, 0, 1, 0})}}, "qwen35")),
            "3 8/8 64/64 f16");
  EXPECT_THAT(summary(gguf({{".attention.head_count", u32(0)}})), HasSubstr("no layer"));
}

TEST_F(GgufTest, ReadsOnlyTheStartOfAHugeFile) {
  const std::string path = write(gguf());
  std::filesystem::resize_file(path, 80ULL << 30);
  EXPECT_EQ(summaryOfFile(path), "4 8/8 64/64 f16");
  write(gguf({{"z", list(6, 1ULL << 30, "")}}));
  std::filesystem::resize_file(path, 80ULL << 30);
  EXPECT_THAT(summaryOfFile(path), HasSubstr("limit of 256 MiB"));
}

TEST_F(GgufTest, ASplitModelNeedsItsFirstPart) {
  EXPECT_EQ(summary(gguf({{"split.no", u16(0)}})), "4 8/8 64/64 f16");
  EXPECT_THAT(summary(gguf({{"split.no", u16(1)}})), HasSubstr("part 2 of a split model"));
}

TEST_F(GgufTest, ARefusalNamesTheCause) {
  EXPECT_THAT(summaryOfFile(write("version https:", "lfs.gguf")), HasSubstr("does not start as"));
  EXPECT_THAT(summary("GGUF" + raw(4)), HasSubstr("GGUF version 4"));
  EXPECT_THAT(summary("GGUF" + raw(3) + raw(0UL) + raw(0UL)),
              HasSubstr("'general.architecture' is missing"));
  EXPECT_THAT(summary("GGUF" + raw(3) + raw(0UL) + raw(~0UL)), HasSubstr("more keys than"));
  EXPECT_THAT(summary(gguf({{"general.architecture", text("other")}})),
              HasSubstr("'other.block_count' is missing"));
  EXPECT_THAT(summary(gguf({{".block_count", u32(1 << 20)}})), HasSubstr("the limit is 1024"));
  EXPECT_THAT(summary(gguf({{"z", raw(13)}})), HasSubstr("unknown type 13"));
  EXPECT_THAT(summary(gguf({{"z", list(10, 1ULL << 61, "")}})), HasSubstr("ends within"));
  EXPECT_THAT(summary(gguf({{".attention.head_count", i32s({8})}})),
              HasSubstr("has 1 entries for 4 layers"));
  std::string nest = raw(9);
  for (int i = 0; i < 100; ++i) nest += raw(9) + raw(1UL);
  EXPECT_THAT(summary(gguf({{"z", nest}})), HasSubstr("limit of 32"));
}

TEST_F(GgufTest, EveryTruncationIsRefused) {
  const std::string whole = gguf();
  for (std::size_t size = 4; size < whole.size(); ++size) {
    ASSERT_THAT(summary(whole.substr(0, size)), HasSubstr("ends within its metadata")) << size;
  }
}

TEST_F(GgufTest, ADamagedFileIsReadOrNamed) {
  const std::string whole = gguf({{".attention.head_count_kv", i32s({0, 2, 0, 2})}});
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string damaged = whole;
    damaged[random() % whole.size()] = static_cast<char>(random());
    ASSERT_THAT(summary(damaged),
                testing::AnyOf(testing::EndsWith("f16"), testing::StartsWith(folder_.string())));
  }
}

}  // namespace
}  // namespace kvx
