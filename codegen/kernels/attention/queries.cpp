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

Queries::Queries(const PageLayout& layout, const SharedLayout& shared, int count)
    : count(count),
      plain{Address::shared(shared.queries), queryStride(layout.keys)},
      rotated{Address::shared(shared.codedQueries), queryStride(layout.keys)} {}

std::vector<F32> Queries::load(const KernelContext& context, const Item& item) const {
  const TensorLayout& keys = context.layout.keys;
  std::vector<F32> loaded;
  for (int first = 0; first < count * keys.paddedDim; first += context.team.threads) {
    const I32 index = context.team.thread + first;
    const I32 channel = index % keys.paddedDim;
    const Address row = QueryPlace(context, item, index / keys.paddedDim).address(context);
    const F32 number = loadNumber(context.layer.dtype, row + min(channel, keys.dim - 1) * 2);
    loaded.push_back(keys.dim == keys.paddedDim ? number
                                                : select(channel < keys.dim, number, F32(0.0F)));
  }
  return loaded;
}

void Queries::stage(const KernelContext& context, const std::vector<F32>& loaded) const {
  const TensorLayout& keys = context.layout.keys;
  const Team& team = context.team;
  for (int i = 0; i < std::ssize(loaded); ++i) {
    const I32 index = team.thread + i * team.threads;
    const bool inside = (i + 1) * team.threads <= count * keys.paddedDim;
    when(inside ? Bool(true) : index < count * keys.paddedDim, [&] {
      store(plain.at(index / keys.paddedDim, index % keys.paddedDim), loaded[i]);
      if (keys.spec->rotation) {
        store(rotated.at(index / keys.paddedDim, index % keys.paddedDim), loaded[i]);
      }
    });
  }
  if (!keys.spec->rotation) return;
  syncBlock();
  loop(team.warp, count, team.warps,
       [&](I32 query) { rotateInPlace(keys, team, {rotated.at(query, 0), rotated.stride}, 1); });
}

Slots Queries::visibleTo(const Pass& pass, I32 indexInTile) {
  const I32 end = pass.source.length() + QueryPlace(pass, pass.item, indexInTile).token + 1;
  return {pass.visibility().firstSlot(pass.source.length(), end), end};
}

}  // namespace kvx::ir
