// Finds what a format needs to know of its groups: their ranges, and its own sums.
//
// A sum's order is fixed, so that the cache does not depend on how tokens were divided among steps.
// Each 16 channels of a token are added up in order, then the token's totals, and then the tokens.
#pragma once

#include "codegen/kernels/store/staged_tile.h"
#include "codegen/layout/format_programs.h"

namespace kvx::ir {

class Survey {
 public:
  Survey(const Team& team, const TensorLayout& tensor, const FormatPrograms& programs,
         StagedTile& tile, FlushSize size)
      : team_(team), tensor_(tensor), programs_(programs), tile_(tile), size_(size) {}

  // So many neighbouring lanes together survey a group within a token of the loaded tile, and all
  // get the result. If they are several, the whole warp must make the call.
  [[nodiscard]] int lanesOfGroup() const;
  [[nodiscard]] GroupFacts withinToken(I32 slot, I32 firstChannel) const;
  // The warp surveys the groups of the slots from `first`, and loads their tiles to do so. A lane
  // gets those of its share of the channels, or the one for all channels. `scratch` has four words
  // for each token of a tile.
  [[nodiscard]] std::vector<GroupFacts> acrossTokens(I32 first, Address scratch);
  // Goes over those tokens again, for groups of one channel.
  void eachValue(I32 first, Address scratch, llvm::function_ref<void(int group, F32 value)> body);

 private:
  using Numbers = std::vector<F32>;

  [[nodiscard]] Range rangeOfRow(I32 slot, I32 firstChannel, int channels) const;
  [[nodiscard]] Numbers sumsOfRun(I32 slot, I32 first, const FormatPrograms::Terms& terms,
                                  int count) const;
  [[nodiscard]] Numbers sumsOfRow(I32 slot, I32 firstChannel, const FormatPrograms::Terms& terms,
                                  int count) const;
  // Calls `add` for each token and each of the lane's groups. It gets the token's value, if the
  // group has one channel, and else what `ofRow` makes of the token.
  void eachToken(I32 first, Address scratch, bool loads, llvm::function_ref<Numbers(I32 row)> ofRow,
                 llvm::function_ref<void(int group, const Numbers&)> add);
  [[nodiscard]] bool byChannel() const { return tensor_.groupChannels == 1; }
  [[nodiscard]] int groupsOfLane() const;

  const Team& team_;
  const TensorLayout& tensor_;
  const FormatPrograms& programs_;
  StagedTile& tile_;
  FlushSize size_;
};

}  // namespace kvx::ir
