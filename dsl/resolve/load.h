// From a spec's text and the command line's overrides to the CacheSpec that the compiler takes.
// Each error is one message, which starts with the file, line and column or names the flag at
// fault.
#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/OwningOpRef.h>

#include <optional>
#include <string>
#include <vector>

#include "dsl/resolve/model.h"
#include "dsl/resolve/spec.h"

namespace kvx {

// `policy` replaces the spec's kvx.evict if that has another, and the other fields amend either.
struct EvictionOverrides {
  std::optional<std::string> policy;         // --policy; "none": no eviction
  std::optional<double> heavyRatio;          // --heavy-ratio
  std::optional<double> recentRatio;         // --recent-ratio
  std::optional<int> heavyTokens;            // --heavy-tokens
  std::optional<int> recentTokens;           // --recent-tokens
  std::optional<int> pinFirst;               // --pin-first
  std::optional<int> slack;                  // --slack
  std::optional<int> minLength;              // --min-length
  std::optional<float> threshold;            // --threshold
  std::optional<int> observedQueries;        // --window
  std::optional<Eviction::Pooling> pooling;  // --pooling
  std::optional<int> poolSize;               // --kernel-size
  std::optional<bool> pyramid;               // --eviction-strategy
  std::optional<bool> simulate;              // --simulate
  std::optional<bool> mean;                  // --mean
};

// Each applies to all layers. `model` replaces the spec's own, and the other fields amend either.
struct Overrides {
  std::optional<Model> model;                  // --model
  std::optional<int> layers;                   // --layers
  std::optional<int> qHeads;                   // --q-heads
  std::optional<int> kvHeads;                  // --kv-heads
  std::optional<int> headDim;                  // --head-dim
  std::optional<int> valueDim;                 // --value-dim
  std::optional<FloatType> dtype;              // --dtype
  std::optional<int> slidingWindow;            // --sliding-window; 0: none
  std::optional<int> attentionChunk;           // --attention-chunk; 0: none
  std::optional<float> softcap;                // --softcap; 0: none
  std::optional<float> scale;                  // --scale
  std::optional<bool> sinks;                   // --sinks
  std::optional<bool> latent;                  // --latent
  std::optional<int> bits;                     // --bits
  std::optional<int> keyBits;                  // --k-bits, which wins over --bits
  std::optional<int> valueBits;                // --v-bits, likewise
  std::optional<int> groupSize;                // --group-size
  std::optional<int> residualLength;           // --residual-length
  std::optional<Residual::Kind> residualKind;  // --residual
  std::optional<int> exactFirst;               // --exact-first
  std::optional<bool> rotate;                  // --rotate
  EvictionOverrides eviction;
  bool uncompressed = false;  // --full-model, which wins over the layout and the eviction
};

// The context must outlive this.
struct LoadedSpec {
  mlir::OwningOpRef<mlir::ModuleOp> module;  // owns the regions that `cache` points to
  CacheSpec cache;   // its name has letters, digits, '_' and '-' only, and starts with a letter
  std::string text;  // resolved and self-contained: loading it gives the same spec and text
};

// These load the dialects that they need into the context.
llvm::Expected<LoadedSpec> loadSpecFile(mlir::MLIRContext& context, llvm::StringRef path,
                                        const Overrides& overrides = {});
// Messages call the text `fileName`.
llvm::Expected<LoadedSpec> loadSpecText(mlir::MLIRContext& context, llvm::StringRef text,
                                        llvm::StringRef fileName, const Overrides& overrides = {});
llvm::Expected<LoadedSpec> loadPreset(mlir::MLIRContext& context, llvm::StringRef name,
                                      const Overrides& overrides = {});

struct Preset {
  std::string name, description;
};

// Sorted by name.
std::vector<Preset> listPresets();
std::vector<Preset> listPolicies();

}  // namespace kvx
