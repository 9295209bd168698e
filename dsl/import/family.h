// A row of families.jsonc: what a model's code fixes and its files leave unsaid.
#pragma once

#include <llvm/ADT/StringRef.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "dsl/import/fields.h"
#include "dsl/resolve/model.h"

namespace kvx::importer {

// The letters of families.jsonc.
enum LayerKind : char {
  kFull = 'F',
  kSliding = 'S',
  kUncached = '-',
  kChunked = 'C',
  kIndexed = 'I',
  kUnstated = '?',
};

class Family {
 public:
  // An empty `modelType` is for a config that names a model only by its class.
  static Family ofConfig(llvm::StringRef modelType);
  // For a config that was written by hand, and names no model.
  static Family unnamed();
  // Case and punctuation do not count, since tools differ in them.
  static Family ofGguf(llvm::StringRef architecture);

  void checkServable(const Fields& file) const;
  // The family as it is with this many layers.
  Family atDepth(int layers) const;
  // The family as it is with latent attention switched off, if its code has that switch.
  Family withoutLatentAttention() const;

  bool isKnown() const { return known_; }
  // The file's keys for a setting; none if the family's code does not read it. They are valid
  // while this family and `setting` are.
  Fields::Keys keys(llvm::StringRef setting) const;
  // `nested`: the file's sizes have defaults too.
  void addDefaults(nlohmann::json& file, bool nested) const;
  // Refuses a key that bears on attention, unless it is among `keys` or is `alsoRead`.
  void checkKeys(const Fields& file, const Fields::Keys& alsoRead) const;
  // Refuses an unread synonym that differs from `imported`, which is keyed as the table's synonyms.
  void checkSynonyms(const Fields& file, const nlohmann::json& imported) const;
  // Says that kvx does not understand `key` in this family, and how to do without the file.
  Refusal notUnderstood(const Fields& file, llvm::StringRef key) const;

  // One LayerKind for each layer. `period` replaces the length of the family's pattern.
  std::string layerKinds(int layers, std::optional<int> period) const;
  bool hasLayersOf(LayerKind kind) const;
  // Absent: the family has no scale of its own.
  std::optional<float> scale(const Fields& file, int qHeads, int headDim) const;
  bool hasSinks(LayerKind kind) const;
  int slidingKvHeadsFactor() const { return row_.value("sliding_kv_heads_factor", 1); }
  // Whether its last layer is full, whatever the file lists.
  bool forcesLastLayer() const { return row_.value("forces_last", false); }
  bool isLatent() const { return row_.value("latent", false); }
  int attentionsPerLayer() const { return row_.value("attentions_per_layer", 1); }

 private:
  Family(nlohmann::json row, const nlohmann::json& format, llvm::StringRef name, bool known)
      : row_(std::move(row)), format_(&format), name_(name), known_(known) {}

  void checkRefusedKeys(const Fields& file) const;
  bool reads(llvm::StringRef key) const;
  bool bearsOnAttention(llvm::StringRef key) const;

  nlohmann::json row_;
  const nlohmann::json* format_;  // the table's section for the kind of file
  std::string name_;
  bool known_;
};

// Whether a multimodal type attends both ways within its prompt, and causally from there on.
bool hasBidirectionalPrefix(llvm::StringRef modelType);

// For a word of a config's layer_types.
std::optional<LayerKind> layerKindNamed(llvm::StringRef word);

// For files that give no head dim.
int splitAmongHeads(const Fields& fields, const Fields::Keys& widthKeys, int heads);

// The scale of multi-head latent attention, whose logits YaRN sharpens.
float latentScale(int headDim, double yarnLogMultiplier, double yarnFactor);

// From heads with keys and values of their own to the one latent that they are all made from.
void absorbHeads(Model& model, int latentDim, int positionalDim);

// "the model uses FEATURE, which kvx does not support".
Refusal unsupported(const llvm::Twine& feature);
Refusal noCache();

}  // namespace kvx::importer
