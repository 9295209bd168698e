#include "tests/conformance/exercise.h"

namespace kvx::conformance {

int beforeFlush(const Layer& layer, int least) {
  const auto period = [](const Layout& layout) {
    return layout.residual.block ? layout.residual.tokens : layout.tokensTogether();
  };
  const Layout& rarer = period(layer.keys) >= period(layer.values) ? layer.keys : layer.values;
  int length = least;
  while (rarer.format && quantizedTokens(rarer, length) == quantizedTokens(rarer, length + 1)) {
    ++length;
  }
  return length;
}

void exercise(const Spec& spec, const kvx_cache_options& options, int quantized) {
  const Layer& layer = spec.layers.front();
  const int residual = std::max(layer.keys.residual.tokens, layer.values.residual.tokens);
  const int longPrompt = beforeFlush(layer, residual + (quantized ? quantized : sized(100, 2500)));
  const int shortPrompt = spec.model.headRatio() > 8 ? sized(2, 21) : sized(9, 70);

  CheckedCache cache(spec, options);
  Sequence &a = cache.create(), &b = cache.create(), &c = cache.create();
  cache.append({{a, longPrompt}});
  cache.step({{b, shortPrompt}, {a, 1}, {c, 0}});
  cache.append({{b, beforeFlush(layer, b.length + 20) - 1 - b.length}});
  cache.step({{a, 1}, {c, 1}, {b, 3}}, {.outIsF32 = true});
  cache.read(b);
  cache.read(c);
  if (!environment.onCpu) {
    cache.step({{b, 1}, {a, 17}, {c, 150}});
    cache.stepUnchecked({{a, 1}, {b, 2}, {c, 1}}, 140);
    cache.step({{a, 1}, {b, 1}, {c, 1}});
    cache.readAll();
  }
}

}  // namespace kvx::conformance
