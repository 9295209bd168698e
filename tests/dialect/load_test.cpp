#include <llvm/Support/FormatVariadic.h>

#include <fstream>
#include <random>

#include "dsl/dialect/limits.h"
#include "dsl/shipped.h"
#include "tests/dialect/fixture.h"

namespace kvx {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using LoadTest = SpecTest;

constexpr llvm::StringRef kPlain = "kvx.cache @c {\n  kvx.keys none\n  kvx.values none\n}\n";

std::string repeated(llvm::StringRef text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

std::string describe(const TensorSpec& tensor) {
  return llvm::formatv("{0} {1} {2}x{3} {4}{5}", tensor.format ? tensor.format->name : "none",
                       tensor.bits, tensor.groupTokens, tensor.groupChannels,
                       tensor.residual.kind == Residual::Kind::Block ? "block" : "sliding",
                       tensor.residual.tokens);
}

std::vector<std::string> describeLayers(const CacheSpec& cache) {
  std::vector<std::string> layers;
  for (const int index : cache.classOfLayer) {
    const LayerSpec& layer = cache.classes[index];
    layers.push_back(llvm::formatv("{0}, {1}, {2} {3} {4:e9}", describe(layer.keys),
                                   describe(layer.values), layer.window, layer.softcap,
                                   layer.scale));
  }
  return layers;
}

TEST_F(LoadTest, KiviIsAsItsPaperSays) {
  const LoadedSpec spec = valueOf(preset("kivi", shaped({.kvHeads = 2, .dtype = FloatType::BF16})));
  ASSERT_EQ(spec.cache.classOfLayer, std::vector{0});
  const LayerSpec& layer = spec.cache.classes[0];
  EXPECT_EQ(describe(layer.keys), "min_max 2 32x1 block128");
  EXPECT_EQ(describe(layer.values), "min_max 2 1x32 sliding128");
  EXPECT_EQ(layer.headRatio(), 4);
  EXPECT_FLOAT_EQ(layer.scale, 0.08838835F);
  const Format& format = layer.keys.format.value();
  EXPECT_EQ(format.scaleType, FloatType::BF16);
  EXPECT_EQ(format.offsetType, FloatType::BF16);
  EXPECT_TRUE(spec.module.get()->isAncestor(format.encode->getParentOp()));
}

TEST_F(LoadTest, ASlipIsNamedWithItsLine) {
  const std::string good = R"(kvx.format @f levels uniform {
  kvx.encode (%x, %top) {
    %c = arith.constant 0.9 : f32
    %r = kvx.round %x to f16
    %s = arith.mulf %r, %c : f32
    kvx.yield %s
  }
}
kvx.cache @mine {
  kvx.model q_heads 2 head_dim 64 sliding_window 4096
  kvx.keys @f bits 3 residual block<128>
  kvx.values @min_max bits 2 group 1x32
  kvx.evict @h2o heavy 0.25 recent 0.5
}
)";
  ASSERT_EQ(errorOf(text(good)), "no error");
  struct Slip {
    std::string right, wrong;
    int line;
    const char* cause;
  };
  for (const auto& [right, wrong, line, cause] :
       std::vector<Slip>{{"0.25", ".25", 13, "a digit before its point: write 0.25"},
                         {"0.25", "0,25", 13, "a number has a comma"},
                         {"0.25", "25%", 13, "no percentages"},
                         {"0.25", "1/4", 13, "no fractions"},
                         {"0.25", "0.25,", 13, "separated by spaces"},
                         {"heavy ", "heavy=", 13, "with no '='"},
                         {"0.5", "0.5;", 13, "has no ';'"},
                         {"0.5", "0.5 # why", 13, "comments start with //"},
                         {"0.5", "0.5 /* why */", 13, "comments start with //"},
                         {"0.5\n}", "0.5", 13, "a '{' is not closed"},
                         {"0.5\n}", "0.5\n}}", 14, "closes nothing"},
                         {"@h2o", "h2o", 13, "write @h2o"},
                         {"@min_max", "min_max", 12, "a format such as @min_max"},
                         {"1x32", "1\u00d732", 12, "not plain ASCII"},
                         {"kvx.values", "values", 12, "did you mean kvx.values?"},
                         {"kvx.keys", "kvx.key", 11, "no op 'kvx.key'; did you mean kvx.keys?"},
                         {"bits 3", "bits 2.5", 11, "a whole number, not '2.5'"},
                         {"block<128>", "block 128", 11, "angle brackets"},
                         {"4096", "4,096", 10, "a number has a comma"},
                         {"4096", "4k", 10, "'k' follows a number"},
                         {"kvx.yield", "return", 6, "did you mean kvx.yield?"},
                         {"yield %s", "yield %s : f32", 6, "takes no type"},
                         {"arith.mulf", "arith.mul", 5, "did you mean arith.mulf?"},
                         {"arith.mulf", "math.mulf", 5, "did you mean arith.mulf?"},
                         {"%r, %c", "%r, 0.9", 5, "a number needs an arith.constant"},
                         {"%r, %c", "%r, %d", 5, "%d is not defined"},
                         {"%c : f32", "%c", 5, "the op's type"},
                         {"0.9 : f32", "0.9", 5, "%c is an f64"},
                         {"to f16", "to e5m2", 4, "expected f16, bf16, e4m3 or e8m0, not 'e5m2'"},
                         {"0.9", "1e-8", 3, "as 1.0e-8"},
                         {"0.9", "2", 3, "write 2.0"},
                         {": f32", ": float", 3, "'float' is not a type"},
                         {"(%x", "(%x: f32", 2, "take no type"}}) {
    std::string spec = good;
    spec.replace(spec.find(right), right.size(), wrong);
    const std::string error = errorOf(text(spec));
    EXPECT_THAT(error, StartsWith("spec.mlir:" + std::to_string(line) + ":")) << wrong;
    EXPECT_THAT(error, HasSubstr(cause)) << wrong;
  }
}

TEST_F(LoadTest, EveryPresetResolvesToAFixedPoint) {
  ASSERT_GE(listPresets().size(), 15);
  for (const auto& [name, description] : listPresets()) {
    const LoadedSpec first = valueOf(preset(name));
    const LoadedSpec second = valueOf(text(first.text));
    EXPECT_EQ(first.cache.name, name);
    EXPECT_THAT(findShipped(shippedPresets(), name)->text.str(), StartsWith("// " + description));
    EXPECT_THAT(first.text, StartsWith("kvx.version 1\n"));
    EXPECT_EQ(second.text, first.text);
    EXPECT_EQ(describeLayers(second.cache), describeLayers(first.cache));
  }
}

TEST_F(LoadTest, EveryShippedFormatHasItsFilesName) {
  for (const ShippedFile& file : shippedFormats()) {
    const std::string group = file.text.contains("kvx.parameters") ? " group 1x32" : "";
    const std::string bits =
        file.text.contains("levels e4") || file.text.contains("levels e5") ? " bits 8" : " bits 4";
    const LoadedSpec spec = valueOf(
        text(("kvx.cache @c { kvx.values none kvx.keys @" + file.name + bits + group + "}").str(),
             shaped()));
    EXPECT_EQ(spec.cache.classes[0].keys.format.value().name, file.name);
  }
}

TEST_F(LoadTest, RandomRangesResolveToAFixedPoint) {
  const std::vector<std::string> changes = {
      "kvx.keys bits 3", "kvx.keys group 16xD residual sliding<7>",   "kvx.values @nf4 group 1x256",
      "kvx.values none", "kvx.attention sliding_window 0 softcap 30", "kvx.attention scale 0.3"};
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::string spec =
        "kvx.cache @c { kvx.model layers 20 q_heads 2 head_dim 100 sliding_window 9 "
        "kvx.keys @min_max bits 2 group 32x1 kvx.values @e5m2_truncated\n";
    for (int range = 0; range < 4; ++range) {
      spec +=
          llvm::formatv("kvx.layers {0} to {1} step {2} {{ {3} }\n", random() % 10,
                        10 + random() % 10, 1 + random() % 3, changes[random() % changes.size()]);
    }
    const LoadedSpec first = valueOf(text(spec + "}"));
    const LoadedSpec second = valueOf(text(first.text));
    ASSERT_EQ(describeLayers(second.cache), describeLayers(first.cache)) << spec;
    ASSERT_EQ(second.text, first.text) << spec;
  }
}

TEST_F(LoadTest, GroupsAndRotationsFitTheHeadDim) {
  const LoadedSpec whole = valueOf(preset("kvcachex", shaped({.headDim = 192, .valueDim = 100})));
  EXPECT_EQ(whole.cache.classes[0].keys.groupChannels, 192);
  EXPECT_EQ(whole.cache.classes[0].values.groupChannels, 100);
  const LoadedSpec rotated = valueOf(preset("exl2-q4", shaped({.headDim = 64, .valueDim = 24})));
  EXPECT_EQ(rotated.cache.classes[0].keys.rotation.value().stride, 2);
  EXPECT_FALSE(rotated.cache.classes[0].values.rotation);
  EXPECT_EQ(rotated.cache.classes[0].values.groupChannels, 24);
}

TEST_F(LoadTest, AnErrorHasItsFileLineAndColumn) {
  EXPECT_EQ(errorOf(text("kvx.cache @c {\n  kvx.keys @min_max bits 9\n  kvx.values none\n}")),
            "spec.mlir:2:3: bits must be from 1 to 8, not 9");
  EXPECT_EQ(errorOf(text("")), "spec.mlir: a spec needs a kvx.cache");
  EXPECT_THAT(errorOf(text("kvx.cache @c {")), StartsWith("spec.mlir:1:"));
  EXPECT_THAT(errorOf(preset("kiwi")), testing::AllOf(HasSubstr("'kiwi'"), HasSubstr("kivi, ")));
}

TEST_F(LoadTest, FilesReadAsTheyAreSaved) {
  const std::string path = testing::TempDir() + "kvx_saved_" + std::to_string(getpid()) + ".mlir";
  std::string windows = "\xEF\xBB\xBF// Two bits\r\n";
  std::string utf16 = "\xFF\xFE";
  for (const char c : kPlain) {
    windows += c == '\n' ? "\r\n" : std::string{c};
    utf16 += {c, '\0'};
  }
  for (const std::string& bytes : {windows, utf16}) {
    std::ofstream(path) << bytes;
    EXPECT_EQ(valueOf(loadSpecFile(context_, path, shaped())).text,
              valueOf(text(kPlain, shaped())).text);
  }
  std::remove(path.c_str());
  EXPECT_EQ(errorOf(loadSpecFile(context_, path)), path + ": No such file or directory");
  EXPECT_THAT(errorOf(loadSpecFile(context_, testing::TempDir())), HasSubstr("Is a directory"));
}

TEST_F(LoadTest, InputPastTheLimitsIsRefused) {
  EXPECT_THAT(errorOf(text(std::string(kMaxSpecBytes + 1, ' '))), HasSubstr("limit of 1 MiB"));
  EXPECT_THAT(errorOf(loadSpecFile(context_, "/dev/zero")), HasSubstr("limit of 1 MiB"));
  EXPECT_THAT(errorOf(text({"a\0b", 3})), HasSubstr("is not text"));
  EXPECT_EQ(errorOf(text(repeated("module {\n", 50000))),
            "spec.mlir:33:8: brackets nest deeper than the limit of 32");
  EXPECT_THAT(errorOf(text("#a = [1]")), HasSubstr("no aliases"));
  EXPECT_THAT(errorOf(text("module attributes {a = affine_map<(i) -> (-i)>} {}")),
              HasSubstr("no affine expressions"));
  std::string program = "kvx.format @f levels uniform { kvx.encode (%x, %top) {\n";
  for (std::size_t i = 0; i < kMaxProgramOps; ++i) {
    program += llvm::formatv("%{0} = kvx.narrow %x\n", i);
  }
  EXPECT_THAT(errorOf(text(program + "kvx.yield %x } }")), HasSubstr("at most 1024 ops"));
  EXPECT_EQ(errorOf(text("// " + repeated("(", 99) + "\n" + kPlain.str(), shaped())), "no error");
}

TEST_F(LoadTest, ADamagedSpecLoadsOrSaysWhere) {
  const std::string whole = valueOf(preset("nf4")).text + "\n";
  std::mt19937 random(2);
  for (int round = 0; round < 1000; ++round) {
    std::string damaged = whole;
    damaged.replace(random() % whole.size(), random() % 24, whole, random() % whole.size(),
                    random() % 24);
    ASSERT_THAT(errorOf(text(damaged)), testing::AnyOf("no error", StartsWith("spec.mlir:")))
        << damaged;
  }
}

}  // namespace
}  // namespace kvx
