#include "codegen/kernels/attention/queries.h"

#include "codegen/kernels/source/exact_rows.h"

namespace kvx::ir {

QueryPlace::QueryPlace(const KernelContext& context, const Item& item, I32 indexInTile) {
  const int ratio = context.layer.headRatio();
  const I32 wanted = item.firstQuery + indexInTile;
  const I32 query = min(wanted, item.tokens * ratio - 1);
  exists = query == wanted;
  token = query / ratio;
  row = item.firstRow + token;
  head = item.kvHead * ratio + query % ratio;
}

// The row is clamped, because isAsPlanned may not yet have checked that the tensor has it.
Address QueryPlace::address(const KernelContext& context) const {
  const Inputs& arguments = context.arguments;
  return rowOf(arguments.q, arguments.qStrides, min(row, arguments.rows - 1), head, 2);
}

QueryChannels::QueryChannels(const KernelContext& context, const Item& item, Side side, int first,
                             int count)
    : team_(context.team), count_(count), dim_(context.layout[side].paddedDim) {
  const int channels = context.layout[side].dim;
  const int before = side == kKeys ? context.layer.latentDim() : 0;
  for (int done = 0; done < count * dim_; done += team_.threads) {
    const I32 index = team_.thread + done;
    const Address row =
        QueryPlace(context, item, index / dim_ + first).address(context) + before * 2;
    const F32 number = loadNumber(context.layer.dtype, row + min(index % dim_, channels - 1) * 2);
    loaded_.push_back(channels == dim_ ? number
                                       : select(index % dim_ < channels, number, F32(0.0F)));
  }
}

void QueryChannels::store(const Rows& rows) const {
  for (int i = 0; i < std::ssize(loaded_); ++i) {
    const I32 index = team_.thread + i * team_.threads;
    when((i + 1) * team_.threads <= count_ * dim_ ? Bool(true) : index < count_ * dim_,
         [&] { ir::store(rows.at(index / dim_, index % dim_), loaded_[i]); });
  }
}

Queries::Queries(const PageLayout& layout, const SharedLayout& shared, int count)
    : count(count),
      plain{Address::shared(shared.queries), queryStride(layout.keys)},
      rotated{Address::shared(shared.codedQueries), queryStride(layout.keys)},
      latent{Address::shared(shared.latentQueries), queryStride(layout.values)},
      rotatedLatent{Address::shared(shared.codedLatentQueries), queryStride(layout.values)} {}

void Queries::stage(const KernelContext& context, const Item& item) const {
  const Team& team = context.team;
  const auto stageFor = [&](Side side, const Rows& forExact, const Rows& forCoded) {
    const TensorLayout& tensor = context.layout[side];
    const QueryChannels channels(context, item, side, 0, count);
    channels.store(forExact);
    if (!tensor.spec->rotation) return;
    channels.store(forCoded);
    syncBlock();
    loop(team.warp, count, team.warps, [&](I32 query) {
      rotateInPlace(tensor, team, {forCoded.at(query, 0), forCoded.stride}, 1);
    });
  };
  stageFor(kKeys, plain, rotated);
  if (context.layer.isLatent) stageFor(kValues, latent, rotatedLatent);
}

Slots Queries::visibleTo(const Pass& pass, I32 indexInTile) {
  const I32 end = pass.source.length() + QueryPlace(pass, pass.item, indexInTile).token + 1;
  return {pass.visibility().firstSlot(pass.source.length(), pass.source.tokensSeen(), end), end};
}

}  // namespace kvx::ir
