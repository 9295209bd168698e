#include "tests/reference/random_layout.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "tests/reference/presets.h"

namespace kvx::reference {
namespace {

// Straight-line arithmetic that can be printed and run. A value is the index of its statement.
class Program {
 public:
  using Value = std::size_t;
  using Values = std::vector<float>;

  using Term = std::function<float(float x, float level, float outer)>;

  explicit Program(std::size_t arguments) : arguments_(arguments) {}

  Value constant(float x) {
    return add(std::format("arith.constant {:.9e} : f32", x), [x](const Run&) { return x; });
  }
  Value unary(const char* op, float (*meaning)(float), Value a) {
    return add(std::format("{} %v{} : f32", op, a), [=](const Run& v) { return meaning(v[a]); });
  }
  template <class Meaning>
  Value binary(const char* op, Meaning meaning, Value a, Value b) {
    return add(std::format("{} %v{}, %v{} : f32", op, a, b),
               [=](const Run& v) { return meaning(v[a], v[b]); });
  }
  Value sum(Value a, Value b) { return binary("arith.addf", std::plus(), a, b); }
  Value difference(Value a, Value b) { return binary("arith.subf", std::minus(), a, b); }
  Value product(Value a, Value b) { return binary("arith.mulf", std::multiplies(), a, b); }
  Value quotient(Value a, Value b) { return binary("arith.divf", std::divides(), a, b); }
  Value larger(Value a, Value b) { return binary("arith.maxnumf", fmaxf, a, b); }
  Value rounded(Value a, Type type) {
    return add(std::format("kvx.round %v{} to {}", a, nameOf(type)),
               [=](const Run& v) { return roundTo(type, v[a]); });
  }
  Value bySign(Value a, Value ifNegative, Value otherwise) {
    const Value zero = constant(0);
    const Value negative = binary("arith.cmpf olt,", std::less(), a, zero);
    return add(std::format("arith.select %v{}, %v{}, %v{} : f32", negative, ifNegative, otherwise),
               [=](const Run& v) { return v[negative] != 0 ? v[ifNegative] : v[otherwise]; });
  }

  Value nearest(const Format& format, Value a) {
    return add(std::format("kvx.nearest %v{}", a),
               [=](const Run& v) { return nearestLevel(format, *v.group, v[a]); });
  }
  // `body` makes %term of %x, of %level if it is among `arguments`, and of the value called {0}.
  Value groupSum(const char* arguments, std::string body, Value outer, const Term& term) {
    body.replace(body.find("{0}"), 3, std::format("%v{}", outer));
    return add(std::format("kvx.sum ({}) {{ {} kvx.yield %term }}", arguments, body),
               [=](const Run& v) {
                 return v.group->sum(
                     [&](float x) { return term(x, v.levelOf ? v.levelOf(x) : 0, v[outer]); });
               });
  }

  [[nodiscard]] Values run(Values values, const Group& group, Format::LevelOf levelOf = {}) const {
    Run state{std::move(values), &group, std::move(levelOf)};
    for (const auto& statement : statements_) state.values.push_back(statement(state));
    return state.values;
  }

  [[nodiscard]] std::string text(const char* op, const std::string& types,
                                 const std::vector<Value>& results) const {
    std::string arguments, yielded;
    for (Value i = 0; i < arguments_; ++i) arguments += std::format(", %v{}", i);
    for (const Value result : results) yielded += std::format(", %v{}", result);
    return std::format("  {} ({}){} {{\n{}    kvx.yield {}\n  }}\n", op, arguments.substr(2), types,
                       body_, yielded.substr(2));
  }

 private:
  struct Run {
    float operator[](Value value) const { return values[value]; }

    Values values;
    const Group* group;
    Format::LevelOf levelOf;
  };

  Value add(const std::string& text, std::function<float(const Run&)> meaning) {
    const Value value = arguments_ + statements_.size();
    body_ += std::format("    %v{} = {}\n", value, text);
    statements_.push_back(std::move(meaning));
    return value;
  }

  std::size_t arguments_;
  std::string body_;
  std::vector<std::function<float(const Run&)>> statements_;
};
using Value = Program::Value;

class FormatMaker {
 public:
  FormatMaker(Random& random, const std::string& name, bool isRegrouped)
      : random_(random), format_{.name = name}, isRegrouped_(isRegrouped) {}

  Layout make() {
    format_.definition = std::format("kvx.format @{} levels {} {{\n", format_.name, chooseLevels());
    parameterCount_ = random_.among({0, 1, 1, 1, 2, 2, 2, 2});
    if (parameterCount_) makeParameters();
    makeEncode();
    if (parameterCount_ && !isRegrouped_ && random_.oneIn(3)) makeRefit();
    format_.definition += "}\n";
    return {std::make_shared<Format>(format_), bits_};
  }

 private:
  std::string chooseLevels() {
    using enum Levels;
    format_.levels =
        random_.among({Uniform, Uniform, Centered, Symmetric, E4M3, E5M2, E2M1, Table, Table});
    bits_ = format_.levels == E4M3 || format_.levels == E5M2 ? 8 : random_.between(1, 8);
    if (format_.levels == E2M1) bits_ = 4;
    const Group group{.bits = bits_};
    switch (format_.levels) {
      case Uniform: lowest_ = 0, highest_ = group.top(); return "uniform";
      case Centered: lowest_ = -group.center(), highest_ = group.center() - 1; return "centered";
      case Symmetric: highest_ = group.top() / 2, lowest_ = -highest_; return "symmetric";
      case E2M1: lowest_ = -6, highest_ = 6; return "e2m1";
      case E4M3: lowest_ = -448, highest_ = 448; return "e4m3";
      case E5M2: lowest_ = -1024, highest_ = 1024; return "e5m2";
      case Table: break;
    }
    const int count = std::max(2, (1 << bits_) - random_.between(0, 1));
    std::string text;
    for (float level = -0.1F * static_cast<float>(count); std::ssize(format_.table) < count;) {
      format_.table.push_back(level);
      text += std::format(", {:.9e}", level);
      level += 0.01F * static_cast<float>(random_.between(5, 35));
    }
    lowest_ = format_.table.front();
    highest_ = format_.table.back();
    format_.tiesUp = random_.oneIn(2);
    return "table [" + text.substr(2) + (format_.tiesUp ? "] ties up" : "]");
  }

  std::string chooseType(std::optional<Type>& type) {
    type = random_.among<std::optional<Type>>(
        {std::nullopt, Type::F16, Type::BF16, Type::F32, Type::E4M3, Type::E8M0});
    if (isRegrouped_ && type > Type::F32) type = Type::F16;
    return type ? nameOf(*type) : "dtype";
  }

  void makeParameters() {
    enum : std::uint8_t { kMin, kMax, kPeak, kTop, kArguments };
    const bool hasOffset = parameterCount_ == 2;
    Program p(kArguments);
    Value width = hasOffset ? p.difference(kMax, kMin) : p.unary("math.absf", fabsf, kPeak);
    width = p.product(width, p.constant(random_.among({1.0F, 0.9F, 0.75F, 1.125F})));
    if (!isRegrouped_ && random_.oneIn(3))
      width = p.sum(p.product(width, p.constant(0.5F)), spread(p, kMin));
    width = p.larger(width, p.constant(1e-4F));
    const float reach = hasOffset ? highest_ - lowest_ : std::max(-lowest_, highest_);
    Value scale = p.quotient(width, format_.levels == Levels::Uniform ? +kTop : p.constant(reach));
    if (random_.oneIn(4))
      scale = p.rounded(scale, random_.among({Type::BF16, isRegrouped_ ? Type::BF16 : Type::E8M0}));
    if (random_.oneIn(5)) {
      const Value level = p.unary("math.absf", fabsf, p.nearest(format_, p.quotient(width, scale)));
      scale = p.product(scale, p.sum(p.constant(1), p.product(level, p.constant(1e-4F))));
    }
    if (!hasOffset && random_.oneIn(2)) {
      scale = p.bySign(kPeak, p.unary("arith.negf", [](float x) { return -x; }, scale), scale);
    }

    std::vector<Value> results = {scale};
    std::string types = chooseType(format_.scaleType);
    if (hasOffset) {
      results.push_back(p.difference(kMin, p.product(scale, p.constant(lowest_))));
      types += ", " + chooseType(format_.offsetType);
    }
    format_.definition += p.text("kvx.parameters", " -> (" + types + ")", results);
    format_.parameters = [p, results, hasOffset](const Group& group) {
      const auto values = p.run({group.min, group.max, group.peak, group.top()}, group);
      return Parameters{values[results[0]], hasOffset ? values[results[1]] : 0};
    };
  }

  // The mean distance from the mean, whose second sum needs the first.
  static Value spread(Program& p, Value least) {
    const Value count = p.groupSum("%x", "%term = math.absf {0} : f32", p.constant(1),
                                   [](float, float, float) { return 1; });
    const auto distances = [&](Value from) {
      return p.quotient(
          p.groupSum("%x", "%d = arith.subf %x, {0} : f32 %term = math.absf %d : f32", from,
                     [](float x, float, float outer) { return std::abs(x - outer); }),
          count);
    };
    return distances(p.sum(least, distances(least)));
  }

  // Moves the scale a little, by an amount that every level has a say in.
  void makeRefit() {
    Program p(parameterCount_ + 1);
    const Value total = p.groupSum(
        "%x, %level", "%l = math.absf %level : f32 %term = arith.addf %l, {0} : f32", p.constant(1),
        [](float, float level, float outer) { return std::abs(level) + outer; });
    const Value share = p.quotient(total, p.sum(total, p.constant(50)));
    std::vector<Value> results = {
        p.product(0, p.sum(p.constant(0.9F), p.product(share, p.constant(0.1F))))};
    if (parameterCount_ == 2) results.push_back(1);
    format_.definition += p.text("kvx.refit", "", results);
    format_.refit = [p, results](const Parameters& chosen, const Group& group,
                                 const Format::LevelOf& levelOf) {
      Program::Values arguments = {chosen.scale, chosen.offset};
      arguments.resize(results.size());
      arguments.push_back(group.top());
      return Parameters{p.run(std::move(arguments), group, levelOf)[results[0]], chosen.offset};
    };
  }

  void makeEncode() {
    enum : std::uint8_t { kX, kScale, kOffset };
    Program p(parameterCount_ + 2);
    Value result = parameterCount_ == 2 ? p.difference(kX, kOffset) : +kX;
    if (parameterCount_) {
      result = random_.oneIn(2) ? p.quotient(result, kScale)
                                : p.product(result, p.quotient(p.constant(1), kScale));
    }
    if (random_.oneIn(4)) result = p.rounded(result, Type::F16);
    if (format_.levels == Levels::Uniform || format_.levels == Levels::Centered) {
      result = toCode(p, p.difference(result, p.constant(lowest_)));
    }
    format_.definition += p.text("kvx.encode", "", {result});
    format_.encode = [p, result, count = parameterCount_](float x, const Parameters& parameters,
                                                          const Group& group) {
      Program::Values arguments = {x, parameters.scale, parameters.offset};
      arguments.resize(count + 1);
      arguments.push_back(group.top());
      return p.run(std::move(arguments), group)[result];
    };
  }

  Value toCode(Program& p, Value x) {
    switch (random_.between(0, 4)) {
      case 0: return p.unary("math.roundeven", rintf, x);
      case 1: return p.unary("math.round", roundf, x);
      case 2: return p.unary("math.floor", floorf, p.sum(x, p.constant(0.5F)));
      case 3: return p.unary("math.ceil", ceilf, p.sum(x, p.constant(-0.5F)));
      default: return p.sum(x, p.constant(0.4F));  // and truncated as every code is
    }
  }

  Random& random_;
  Format format_;
  bool isRegrouped_;
  int bits_ = 0, parameterCount_ = 0;
  float lowest_ = 0, highest_ = 0;  // of the levels that are aimed for
};

}  // namespace

Layout randomLayout(Random& random, const std::string& name, bool isEvicted) {
  if (random.oneIn(12)) return {};
  const int shape = random.between(0, 5);
  // Store cannot bound the error of regrouping for a format with sums or with coarse parameters.
  Layout layout = FormatMaker(random, name, shape < 3 && isEvicted).make();
  if (random.oneIn(4)) {
    layout.format = shippedFormat(random.among({"min_max", "min_max_f32", "ggml_peak"}));
  }
  if (layout.format->parameters) {
    const int size = 16 * random.among({1, 1, 2, 2, 2, 3, 4, 5, 8});
    layout.groupTokens = shape < 3 ? size : 1;
    layout.groupChannels = shape < 2 ? 1 : shape < 4 ? kWholeRow : size;
    if (shape >= 3 && random.oneIn(3)) layout.meanTokens = 16 * random.among({1, 2, 3, 4});
  }
  switch (random.between(0, 2)) {
    case 0: layout.residual = {.tokens = random.between(1, 70)}; break;
    case 1:
      layout.residual = {
          true, layout.tokensTogether() * random.between(1, layout.tokensTogether() > 1 ? 2 : 70)};
      break;
    default: break;
  }
  if (random.oneIn(4))
    layout.rotation = {1 << random.between(1, 6), random.among({1, 1, 2, 3}), random.oneIn(2)};
  return layout;
}

}  // namespace kvx::reference
