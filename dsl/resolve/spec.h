// A verified kvx.cache with every override and default resolved: what the compiler works from.
// Formats stay programs: their regions point into the module, which must outlive the spec.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace mlir {
class Region;
}

namespace kvx {

// The last two take a byte, and serve only for scales and offsets. E8M0 is a power of two.
enum class FloatType : std::uint8_t { F16, BF16, F32, E4M3, E8M0 };

// What a code stands for: value = scale * level(code) + offset.
enum class Levels : std::uint8_t {
  Uniform,   // the code
  Centered,  // code - 2^(bits - 1)
  E4M3,      // the code read as FP8
  E5M2,
  Table,
  Symmetric,  // code - (2^bits - 1) / 2
  E2M1,       // the code read as FP4
};

// Region arguments and results are f32.
struct Format {
  std::string name;
  Levels levels = Levels::Uniform;
  std::vector<float> table;             // ascending, at most 2^bits entries
  bool tiesUp = false;                  // between two of the table's levels
  std::optional<FloatType> scaleType;   // absent without `parameters`: the scale is 1
  std::optional<FloatType> offsetType;  // absent: the offset is 0
  // (min, max, peak, largest code) -> scale [, offset]. They are stored rounded and saturated.
  mlir::Region* parameters = nullptr;
  // (x, the results of `parameters` before rounding..., largest code) -> for uniform and centered
  // levels the code, which is clamped to [0, largest code] and truncated; for the others the level
  // wanted, of which the nearest finite one is taken (ties to even, except in a table).
  // NaN counts as 0.
  mlir::Region* encode = nullptr;
  // (the results of `parameters`..., largest code) -> what is stored in their place. Its sums see
  // each value's level too. It may be null.
  mlir::Region* refit = nullptr;
};

struct Residual {
  enum class Kind : std::uint8_t { Block, Sliding };
  Kind kind = Kind::Sliding;
  int tokens = 0;  // for a residual block, a multiple of the group's tokens
};

// In each run of size * stride channels, those at r, r + stride, ... go through an orthonormal
// Sylvester Hadamard transform and land at r * size, r * size + 1, ... Channels past the last whole
// run stay as they are. A size that is no power of two is the head dim, with a stride of 1. It
// stands for a transform of each power of two in it, so 100 channels go as 64, 32 and 4.
struct Rotation {
  int size = 0;
  int stride = 1;
  bool isSigned = false;  // the rotated channels are first multiplied by fixed signs
};

struct TensorSpec {
  int dim = 0;
  std::optional<Format> format;  // absent: stored as given, in 16 bits, with no residual
  int bits = 16;
  // 1 x G, G x 1, 1 x dim or G x dim, with G a multiple of 16; 1 x dim without parameters.
  int groupTokens = 1;
  int groupChannels = 0;  // at most dim
  Residual residual;
  std::optional<Rotation> rotation;
  // Each rotated channel's mean over this many tokens is stored in the model's type, and is taken
  // out before quantization. 0: none. Groups then lie within a token.
  int meanTokens = 0;

  // The tokens that are quantized together.
  [[nodiscard]] int tokensTogether() const { return meanTokens > 0 ? meanTokens : groupTokens; }
};

// What a policy can know of a token. Heads that keep one set sum their attention, last attention
// and votes, take the largest of their largest attention, and average the rest. The numbers are
// part of a kernel's shape in tuning databases, so a new signal goes last.
enum class Signal : std::uint8_t {
  Attention,      // summed over the observed queries and the KV head's query heads
  LastAttention,  // of the last observed query, summed over the heads
  Queries,        // observed tokens that could see it
  KeyNorm,
  ValueNorm,
  Hint,          // NaN if the caller gave none
  Votes,         // query heads that had it among their best when the prompt ended
  Age,           // tokens seen after it
  Recency,       // from 0 for the oldest live token to 1 for the newest
  Prompt,        // 1 until the eviction that ends the prompt is over, then 0
  MaxAttention,  // the largest of any one observed query of any one query head
};

// Whether it is kept for each token if the policy reads it, or else computed when it evicts.
inline bool isKept(Signal signal) {
  return signal != Signal::Age && signal != Signal::Recency && signal != Signal::Prompt;
}

// The part of kvx.evict that kernels are built from.
struct Eviction {
  // These two are in the order of library_abi.h's constants.
  enum class When : std::uint8_t { AfterPrompt, Always };
  enum class Scope : std::uint8_t { EachHead, SharedBudget, OneSetPerLayer, OneSet };
  enum class Pooling : std::uint8_t { None, Average, Maximum };

  std::string policy;
  // No arguments; kvx.signal and kvx.normalize beside arithmetic. Yields the priority; NaN is
  // lowest.
  mlir::Region* priority = nullptr;
  std::set<Signal> signals;  // that it reads
  When when = When::Always;
  Scope scope = Scope::EachHead;
  bool simulates = false;
  bool hasThreshold = false;
  int observedQueries = 0;  // the size of the observation window; 0: the whole prompt
  int every = 1;            // after the prompt, one step in so many is observed
  float decay = 1;          // of the summed attention, at each step after the prompt
  // Pools the priorities of the live tokens before the observation window, with zeros past both
  // ends.
  Pooling pooling = Pooling::None;
  int poolSize = 1;  // odd
  // The most query heads for a KV head in any layer. All of a library's ledgers have one layout.
  int mostQueryHeads = 1;

  [[nodiscard]] bool readsAttention() const {
    return signals.contains(Signal::Attention) || signals.contains(Signal::LastAttention) ||
           signals.contains(Signal::MaxAttention) || signals.contains(Signal::Votes);
  }
};

// The part that the runtime works with. A count of tokens is used if it is not negative.
struct Budget {
  double heavyRatio = 0, recentRatio = 0;
  int heavyTokens = -1, recentTokens = -1;
  int pinFirst = 0, slack = 0, minLength = 0;
  float threshold = 0;
  int pyramid = 0;       // heavy falls over the layers to 1 / pyramid of its mean; 0: uniform
  double sureShare = 0;  // of heavy, that each head keeps under a shared budget
};

// A class of layers, which are alike in geometry, layout and attention.
struct LayerSpec {
  FloatType dtype = FloatType::F16;
  int qHeads = 1, kvHeads = 1;
  TensorSpec keys, values;
  int window = 0;          // the sliding window; 0: none
  bool isChunked = false;  // the window does not slide, but starts at each multiple of its size
  float softcap = 0;       // 0: none
  float scale = 0;
  bool sinks = false;
  // The values are a latent, which is also the first part of each key; `keys` are the rest.
  bool isLatent = false;
  int exactFirst = 0;                // the first slots, whose 16-bit rows are kept beside the pages
  std::optional<Eviction> eviction;  // the same in every layer
  bool paged = false;                // in every layer or none: the kernels work on an engine's pool

  [[nodiscard]] int headRatio() const { return qHeads / kvHeads; }
  // Where a query's channels for `keys` begin.
  [[nodiscard]] int latentDim() const { return isLatent ? values.dim : 0; }
  // Whether evicted tokens leave the pages, which a simulated policy only masks.
  [[nodiscard]] bool freesEvicted() const { return eviction && !eviction->simulates; }
};

// The class of a layer with no KV cache of its own.
inline constexpr int kNoClass = -1;

struct CacheSpec {
  std::string name;
  std::vector<LayerSpec> classes;  // the distinct kinds of layer
  std::vector<int> classOfLayer;   // by the model's own layer numbers
  Budget budget;
};

}  // namespace kvx
