#include "dsl/import/configuration.h"

#include <mlir/IR/MLIRContext.h>

#include <nlohmann/json.hpp>

#include "dsl/resolve/load.h"
#include "tests/import/fixture.h"

namespace kvx {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class ConfigurationTest : public ImportTest {
 protected:
  Configuration read(const std::string& yaml) const {
    llvm::Expected<Configuration> configuration = importConfiguration(write(yaml, "c.yaml"));
    if (!configuration) throw std::runtime_error(llvm::toString(configuration.takeError()));
    return *configuration;
  }

  nlohmann::json json(const std::string& yaml) const {
    return nlohmann::json::parse(read(yaml).json);
  }

  std::string error(const std::string& yaml) const {
    return llvm::toString(importConfiguration(write(yaml, "c.yaml")).takeError());
  }

  static std::string textOf(llvm::Expected<LoadedSpec> spec) {
    if (!spec) throw std::runtime_error(llvm::toString(spec.takeError()));
    return spec->text;
  }

  std::string spec(const std::string& yaml) {
    return textOf(loadSpecText(context_, read(yaml).spec, "spec", geometry_));
  }

  mlir::MLIRContext context_{mlir::MLIRContext::Threading::DISABLED};
  Overrides geometry_{.qHeads = 4, .headDim = 64};
};

TEST_F(ConfigurationTest, ShippedValuesGiveThePreset) {
  EXPECT_EQ(spec(""), textOf(loadPreset(context_, "kvcachex", geometry_)));
  EXPECT_THAT(read("").warnings, IsEmpty());
}

TEST_F(ConfigurationTest, AFileAsPeopleSaveItReadsLikeACleanOne) {
  const std::string clean =
      "compression:\n  quantization_bits: 4\n  enabled: true\n"
      "edge:\n  max_memory_bytes: 2000000000\nbenchmark:\n  modes: [kvcachex]\n";
  const std::string wanted = read(clean).json;
  ASSERT_NE(wanted, read("").json);

  std::string crlf;
  std::string utf16 = "\xFF\xFE";
  for (const char next : clean) {
    crlf += next == '\n' ? "\r\n" : std::string(1, next);
    utf16 += {next, '\0'};
  }
  for (const std::string& variant : {
           "\xEF\xBB\xBF" + crlf,
           utf16,
           "# caf\xE9\n---\n" + clean + "  # the end\n...\n",
           clean + "---\n",
           clean + "model:\nmonitor: {}\nruntime:\n  seed: null\n  device: ~\n  dtype: auto\n",
           std::string("benchmark:\r\n  modes:\r\n  - 'kvcachex' # only\r\n"
                       "edge: {max_memory_bytes: 2_000_000_000}\r\n"
                       "compression: {quantization_bits: 4.0, enabled: Yes}"),
           std::string(R"({"compression": {"quantization_bits": 4}, "edge": {"max_memory_bytes": )"
                       R"(2e9}, "benchmark": {"modes": ["kvcachex"]}})"),
       }) {
    EXPECT_EQ(read(variant).json, wanted) << variant;
  }
}

TEST_F(ConfigurationTest, AliasesAndMergesAreFollowed) {
  const nlohmann::json values = json(
      "a: &a {base_cache_tokens: &n 200, grow_factor: 2}\nb: &b {grow_factor: 3, shrink_factor: "
      "1}\n"
      "scheduler: {shrink_factor: 0.5, <<: [*a, *b], max_cache_tokens: *n}")["values"];
  EXPECT_EQ(values["scheduler.base_cache_tokens"], 200);
  EXPECT_EQ(values["scheduler.max_cache_tokens"], 200);
  EXPECT_EQ(values["scheduler.grow_factor"], 2);
  EXPECT_EQ(values["scheduler.shrink_factor"], 0.5);
}

TEST_F(ConfigurationTest, AWrongTypeOrRangeNamesItsKey) {
  const std::pair<const char*, const char*> cases[] = {
      {"compression:\n  quantization_bits: 3",
       "c.yaml:2:22: compression.quantization_bits is 3, but must be one of 4, 8"},
      {"model: {max_new_tokens: '24'}",
       "model.max_new_tokens is \"24\", but must be an integer from 1 to 1048576"},
      {"model: {max_new_tokens: 2.5}", "model.max_new_tokens is 2.5, but"},
      {"model: {max_new_tokens: 99999999999999999999}", "model.max_new_tokens is 9999"},
      {"model: {max_new_tokens: true}", "model.max_new_tokens is true, but"},
      {"model: {name: [a]}", "model.name is a list, but must be one line of text"},
      {R"(model: {name: "a\0\e"})", R"(model.name is "a\u0000\u001b", but)"},
      {"monitor: {attention_decay: .nan}", "monitor.attention_decay is .nan, but"},
      {"eviction: {target_keep_ratio: 70}", "is 70, but must be a number from 0.001 to 1"},
      {"eviction: {enabled: 1}", "eviction.enabled is 1, but must be true or false"},
      {"benchmark: {modes: kvcachex}", "benchmark.modes is \"kvcachex\", but must be a list"},
      {"benchmark: {modes: [cache]}",
       "an item of benchmark.modes is \"cache\", but must be one of"},
      {"workloads: {long_context_targets: [8, ~]}", "long_context_targets is null, but"},
      {"edge: 4", "edge is 4, but must be a mapping of keys"},
      {"- edge", "the file is a list, but must be a mapping of sections"},
  };
  for (const auto& [yaml, message] : cases) EXPECT_THAT(error(yaml), HasSubstr(message));
}

TEST_F(ConfigurationTest, ASlipIsNamedWithItsLine) {
  const std::pair<const char*, const char*> cases[] = {
      {"compression:\n\tquantization_bits: 4\n", "c.yaml:2:1: a tab indents this line"},
      {"compression:\r\n  enabled: true\r\n\tquantization_bits: 4", "c.yaml:3:1: a tab indents"},
      {"compression:\n  \tquantization_bits: 4\n", "c.yaml:2:3: a tab indents"},
      {"benchmark:\n  modes:\n\t- kvcachex\n", "c.yaml:3:1: a tab indents"},
      {"compression:\n  quantization_bits:4\n", "c.yaml:2:3: expected 'key: value'"},
      {"compression:\n  quantization_bits = 4\n", "c.yaml:2:3: expected 'key: value'"},
      {"compression:\n  quantization_bits:4\n\n  enabled: true\n", "c.yaml:2:3: expected 'key: v"},
      {"compression:\n  enabled: true\n  quantization_bits:4\n", "c.yaml:3:3: expected 'key: v"},
      {"compression\n  enabled: true\n", "c.yaml:1:1: expected 'key: value'"},
      {"// why\nedge:\n", "c.yaml:1:1: expected 'key: value'"},
      {"runtime:\n  seed: 1\n   dtype: auto\n", "c.yaml:3:4: this line is not indented as"},
      {"runtime:\n    seed: 1\n  dtype: auto\n", "c.yaml:3:3: this line is not indented as"},
      {"model:\n  name: \"gpt2\nruntime:\n  seed: 1\n", "c.yaml:2:9: this quote is not closed"},
      {"# caf\u00e9\nmodel:\n  name: 'gpt2\nruntime:", "c.yaml:3:9: this quote is not closed"},
      {"model:\n  name: \"gpt2\nruntime:\n  dtype: \"auto\"\n", "c.yaml:2:9: this quote is not"},
      {"model:\n  name: a: b\n", "c.yaml:2:10: a value with a colon needs quotes"},
      {"model:\n  name: \"C:\\models\"\n", "a backslash in double quotes"},
      {"benchmark:\n  modes: [kvcachex\nruntime:\n", "c.yaml:2:10: this bracket is not closed"},
      {"eviction:\n  target_keep_ratio: 0,5\n", "to 1, with no comma"},
  };
  for (const auto& [yaml, message] : cases) EXPECT_THAT(error(yaml), HasSubstr(message)) << yaml;
  EXPECT_EQ(json("model:\n  name: 'it''s\n    long'")["values"]["model.name"], "it's long");
  EXPECT_EQ(json(R"(model: {name: "a\"b\\"})")["values"]["model.name"], R"(a"b\)");
}

TEST_F(ConfigurationTest, EveryKeyRefusesAMapping) {
  const nlohmann::json values = json("")["values"];
  ASSERT_EQ(values.size(), 78);
  for (const auto& [name, value] : values.items()) {
    const auto [section, key] = llvm::StringRef(name).split('.');
    EXPECT_THAT(error(llvm::formatv("{0}:\n  {1}:\n    a: b", section, key)),
                HasSubstr(name + " is a mapping"));
  }
}

TEST_F(ConfigurationTest, AnUnknownKeyIsNamedWithItsLikelyMeaning) {
  const std::pair<const char*, const char*> cases[] = {
      {"compression: {quantisation_bit: 4}",
       "c.yaml:1:15: \"compression.quantisation_bit\" is unknown and has no effect; did you mean "
       "compression.quantization_bits?"},
      {"compression: {bits: 4}", "did you mean compression.quantization_bits?"},
      {"eviction: {enable: no}", "did you mean eviction.enabled?"},
      {"eviction: {attention_decay: 1}", "did you mean monitor.attention_decay?"},
      {"evicton: {enabled: no}", "did you mean eviction?"},
      {"seed: 1", "did you mean runtime.seed?"},
      {"runtime.seed: 1", "did you mean seed, under runtime?"},
      {"author: {[a]: b}", "\"author\" is unknown and has no effect"},
      {"runtime: {seed: 1, seed: 7}", "\"runtime.seed\" is ignored, as it is given again"},
  };
  for (const auto& [yaml, message] : cases) {
    EXPECT_THAT(read(yaml).warnings, ElementsAre(EndsWith(message)));
    EXPECT_EQ(json(yaml)["values"], json("")["values"]);
  }
}

TEST_F(ConfigurationTest, FilesPastTheLimitsAreRefused) {
  std::string laughs = "a0: &a0 [x, x]\n";
  std::string chain = "a0: &a0 {}\n";
  for (int i = 1; i < 40; ++i) {
    laughs += llvm::formatv("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
    chain += llvm::formatv("a{0}: &a{0}\n  <<: *a{1}\n", i, i - 1);
  }
  EXPECT_THAT(error(laughs), HasSubstr("limit of 10000 values"));
  EXPECT_THAT(error("a: &a " + std::string(600000, 'x') + "\nb: *a"), HasSubstr("or 1 MiB"));
  EXPECT_THAT(error(chain), HasSubstr("limit of 32"));
  EXPECT_THAT(error(std::string(100000, '[')), HasSubstr("limit of 32"));
  EXPECT_THAT(error(std::string((1 << 20) + 1, '#')), HasSubstr("limit of 1 MiB"));
  EXPECT_THAT(error("edge: &a {<<: *a}"), HasSubstr("inside its own anchor"));
  EXPECT_THAT(error("edge: !!python/object:a.B {}"), HasSubstr("c.yaml:1:7: tags"));
  EXPECT_THAT(error("edge:\n---\nedge:"), HasSubstr("a second document"));
  EXPECT_THAT(error(","), HasSubstr("not one YAML document"));
  EXPECT_THAT(error("edge: [a"), HasSubstr("c.yaml:1:"));
  EXPECT_THAT(error(std::string("a\0b", 3)), HasSubstr("is not text"));
}

TEST_F(ConfigurationTest, KeysGiveTheLayout) {
  EXPECT_THAT(spec("compression: {quantization_bits: 4, asymmetric_kv_quantization: true, "
                   "segment_tail_tokens: 64, segment_flush_tokens: 32}"),
              HasSubstr("kvx.keys @min_max_f32 bits 4 group 32x1 residual sliding<64>\n"
                        "  kvx.values @min_max_f32 bits 4 group 1xD residual sliding<64>\n"));
  EXPECT_THAT(spec("compression: {asymmetric_kv_quantization: true, segmented_prefix_enabled: no, "
                   "key_quantization_scheme: symmetric_per_head, "
                   "value_quantization_scheme: affine_per_channel}"),
              HasSubstr("kvx.keys @symmetric_f32 bits 8 group 48xD\n"
                        "  kvx.values @min_max_f32 bits 8 group 48x1\n"));
  for (const char* plain : {"enabled: false", "method: low_rank", "method: clustering"}) {
    EXPECT_THAT(spec(llvm::formatv("compression:\n  {0}", plain)),
                HasSubstr("kvx.keys none\n  kvx.values none\n"));
  }
  EXPECT_EQ(spec("compression: {method: hybrid}"), spec(""));
  EXPECT_THAT(read("compression: {method: hybrid}").warnings,
              ElementsAre(HasSubstr("kvx-eval does the rest")));
  EXPECT_EQ(spec("compression: {segment_flush_tokens: 50}"), spec(""));
  EXPECT_THAT(read("compression: {segment_flush_tokens: 50}").warnings,
              ElementsAre(HasSubstr("segment_flush_tokens is 50, and counts as 48")));
}

TEST_F(ConfigurationTest, KeysGiveThePolicy) {
  EXPECT_THAT(spec("scheduler: {base_cache_tokens: 128}"),
              HasSubstr("heavy 0 tokens recent 112 tokens pin_first 16"));
  EXPECT_THAT(spec("scheduler: {max_cache_tokens: 0}"), HasSubstr("heavy 0.7 recent 128 tokens"));
  EXPECT_THAT(spec("eviction: {dynamic_decode_pruning: false}"), HasSubstr("at prefill"));
  EXPECT_THAT(spec("eviction: {prefill_head_aware_eviction: false}"), Not(HasSubstr("votes")));
  EXPECT_THAT(spec("eviction: {enabled: false}"), Not(HasSubstr("kvx.evict")));
  EXPECT_EQ(spec("eviction: {prefill_head_aware_eviction: false, dynamic_decode_pruning: false}"),
            spec("eviction: {enabled: false}"));
  EXPECT_THAT(read("scheduler: {max_cache_tokens: 64, base_cache_tokens: 128}").warnings,
              ElementsAre(HasSubstr("max_cache_tokens is 64, and counts as 128")));
}

// Under several settings, a number changes the spec only if it is said to have an effect.
TEST_F(ConfigurationTest, WhatHasNoEffectLeavesTheSpecAlone) {
  for (const char* base : {"{}", R"({"eviction": {"enabled": false}})",
                           R"({"eviction": {"prefill_head_aware_eviction": false}})",
                           R"({"compression": {"method": "low_rank"}})",
                           R"({"compression": {"segmented_prefix_enabled": false}})",
                           R"({"scheduler": {"max_cache_tokens": 0}})"}) {
    const nlohmann::json resolved = json(base);
    const std::string before = spec(base);
    for (const auto& [name, reason] : resolved["no_effect"].items()) {
      const nlohmann::json& value = resolved["values"][name];
      if (!value.is_number()) continue;
      nlohmann::json changed = nlohmann::json::parse(base);
      const auto [section, key] = llvm::StringRef(name).split('.');
      changed[section][key] = value == 1.2 || value == 1 ? 2 : value.get<double>() / 2;
      EXPECT_EQ(spec(changed.dump()), before) << name << " under " << base;
    }
  }
  for (const char* key :
       {"attention_threshold", "recent_tokens_to_keep", "pin_first_tokens",
        "prefill_observation_window", "decode_prune_margin", "head_score_weight",
        "head_support_weight", "attention_weight", "recency_weight", "semantic_weight"}) {
    EXPECT_NE(spec(llvm::formatv("eviction:\n  {0}: 1", key)), spec("")) << key;
  }
  EXPECT_THAT(spec("scheduler: {attention_probe_interval: 3}\nmonitor: {attention_decay: 0.5}"),
              HasSubstr("every 3 decay 0.5"));
}

}  // namespace
}  // namespace kvx
