// How a thread block whose warps divide a head's channels divides them, and its shared memory.
// Offsets count from the start of the block's workspaces.
#pragma once

#include <array>

#include "abi/schedule.h"
#include "codegen/kernels/attention/decoded/query_fragments.h"

namespace kvx {

struct ChannelSlices {
  ChannelSlices(const LayerSpec& layer, const Schedule& schedule);

  // What a warp's queries must be to meet its slice of one side. Values meet them only as a latent.
  [[nodiscard]] const QueryForm& form(Side side, bool coded) const {
    return forms_[2 * side + (coded ? 1 : 0)];
  }
  [[nodiscard]] int parkedAt(Side side, bool coded) const {
    return parked_[2 * side + (coded ? 1 : 0)];
  }

  // Whether a latent and its queries get second terms in the logits. One term of fp16 already has
  // more digits than a bf16 model's own numbers, unless it is dithered.
  bool scoresLatentExactly = false;
  std::vector<Side> scored;    // the sides that the logits come from
  std::array<int, 2> tiles{};  // of 16 channels, for each warp; the last may have fewer of the keys
  // Whether a side's slices differ only in where they start, so that one code serves all warps.
  std::array<bool, 2> areAlike{};
  int tokens = 0;     // in a sweep
  int registers = 0;  // that the queries, the output and a sweep hold

  // The stages come first. Then the warps meet here: to rotate kRotatedQueries rows of floats, or
  // to add up their parts of a sweep's logits.
  int common = 0;
  // Each warp has its own queries, and its own copy of a page's scales and offsets.
  int own = 0, ownBytes = 0;
  std::array<int, 2> prepared{};
  int bytes = 0;

 private:
  std::vector<QueryForm> forms_;
  std::array<int, 4> parked_{};
};

}  // namespace kvx
