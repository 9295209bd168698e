#include "codegen/kernels/eviction/row_sources.h"

#include <limits>

#include "codegen/kernels/rotation.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

constexpr int kRowsAtOnce = kLanes / 4;
// Positions that see nothing, and that nothing sees.
constexpr int kNoQuery = -1;
constexpr int kNoKey = std::numeric_limits<int>::max();

int rowsRotatedAtOnce(const TensorLayout& keys) {
  return keys.dim > 256 ? kRowsAtOnce / 2 : kRowsAtOnce;
}

Bool isCoded(const Step& step, I32 slot) {
  return within(slot, step.layer.exactFirst, step.header.flushed[kKeys]);
}

}  // namespace

RowSources::RowSources(const Step& step, const RowShape& shape, Address floats)
    : step_(step),
      keys_(step.layout.keys),
      shape_(shape),
      floats_(floats),
      row_(step.team.lane / 4),
      channel_(step.team.lane % 4 * 8) {}

int RowSources::floatBytes(const TensorLayout& keys) {
  return keys.spec->rotation
             ? roundUp(rowsRotatedAtOnce(keys) * (roundUp(keys.dim, kChunkChannels) + 1) * 4, 16)
             : 0;
}

std::vector<Words> RowSources::loadRow(Address row) const {
  std::vector<Words> chunks;
  for (int first = 0; first < keys_.dim; first += kChunkChannels) {
    chunks.push_back(first + kChunkChannels <= keys_.dim
                         ? loadChannels(keys_, row + channel_ * 2, first, 8, true)
                         : loadChannels(keys_, row, channel_ + first, 8, false));
  }
  return chunks;
}

void RowSources::storeRow(Address to, const std::vector<Words>& chunks) const {
  for (int i = 0; i < shape_.chunks; ++i) {
    storeWords(to + channel_ * 2 + 2 * i * kChunkChannels, chunks[i]);
  }
}

void RowSources::storeNotes(Address to, I32 position, F32 normalizer) const {
  when(channel_ == 0, [&] { storeWords(to + shape_.notesByte, {position, bitsOf(normalizer)}); });
}

void RowSources::stageQueries(Address to, I32 first, int stride, bool withNormalizers) const {
  const Item& item = step_.item;
  const int ratio = step_.layer.headRatio();
  struct Row {
    std::vector<Words> chunks;
    Notes notes;
  };
  std::vector<Row> rows;
  for (int done = 0; done < shape_.stagedByWarp; done += kRowsAtOnce) {
    const I32 wanted = first + (row_ + done) * stride;
    const I32 query = min(wanted, item.tokens * ratio - 1);
    const Address row =
        rowOf(step_.arguments.q, step_.arguments.qStrides, item.firstRow + query / ratio,
              item.kvHead * ratio + query % ratio, 2);
    const Address normalizer = step_.ledger->scratch(step_.ledger->layout.normalizers, query);
    rows.push_back({loadRow(row),
                    {select(wanted == query, step_.header.position + query / ratio, I32(kNoQuery)),
                     withNormalizers ? loadFloat(normalizer) : F32(0.0F)}});
  }
  for (int i = 0; i < std::ssize(rows); ++i) {
    const Address mine = to + (row_ + i * kRowsAtOnce) * shape_.bytes;
    storeRow(mine, rows[i].chunks);
    storeNotes(mine, rows[i].notes.position, rows[i].notes.normalizer);
  }
}

void RowSources::stageKeys(Address to, I32 first) const {
  const Header& header = step_.header;
  const auto stageSome = [&](I32 done) {
    const I32 wanted = first + done + row_;
    const I32 slot = min(wanted, step_.newLength() - 1);
    const Address mine = to + (done + row_) * shape_.bytes;
    const I32 kept = loadWord(step_.ledger->position(slot));
    when(!isCoded(step_, slot), [&] { storeRow(mine, loadRow(step_.exactRow(kKeys, slot))); });
    when(min(first + done, step_.newLength() - 1) < header.flushed[kKeys], [&] {
      const int rows = keys_.spec->rotation ? rowsRotatedAtOnce(keys_) : kRowsAtOnce;
      if (rows == kRowsAtOnce) return decodeRows(mine, slot, isCoded(step_, slot));
      loop(0, kRowsAtOnce / rows, 1,
           [&](I32 turn) { decodeRows(mine, slot, isCoded(step_, slot) & (row_ / rows == turn)); });
    });
    const I32 position = select(slot < header.length, kept, header.position + slot - header.length);
    storeNotes(mine, select((wanted == slot) & (position >= 0), position, I32(kNoKey)), 0.0F);
  };
  loop(0, shape_.stagedByWarp, kRowsAtOnce, stageSome);
}

// The whole warp calls this, to decode those of its rows that are wanted.
void RowSources::decodeRows(Address to, I32 slot, Bool isWanted) const {
  const FloatType dtype = step_.layer.dtype;
  const I32 channels = select(isWanted, I32(shape_.chunks * kChunkChannels), I32(0));
  const Address page = step_.page(slot / step_.layout.tokens);
  const auto decoded = [&](I32 channel) {
    return decode(keys_, dtype, page, slot % step_.layout.tokens, min(channel, keys_.dim - 1));
  };
  const Rows floats{floats_, shape_.chunks * kChunkChannels + 1};
  const int rows = rowsRotatedAtOnce(keys_);
  const I32 row = rows < kRowsAtOnce ? row_ % rows : row_;
  const bool rotated = keys_.spec->rotation.has_value();
  if (rotated) {
    loop(channel_ / 8, min(channels, keys_.paddedDim), 4,
         [&](I32 channel) { store(floats.at(row, unsorted(keys_, channel)), decoded(channel)); });
    step_.team.syncLanes();
    unrotateInPlace(keys_, step_.team, floats, rows);
  }
  loop(
      channel_ / 4, channels, 8,
      [&](I32 first) {
        const auto number = [&](I32 channel) {
          const F32 exact = rotated ? loadFloat(floats.at(row, channel)) : decoded(channel);
          return select(channel < keys_.dim, saturate(dtype, exact), F32(0.0F));
        };
        store(to + first * 2, pack(dtype, number(first), number(first + 1)));
      },
      step_.team.target.unrolls ? 2 : 1);
  if (rotated) step_.team.syncLanes();
}

}  // namespace kvx::ir
