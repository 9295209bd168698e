#include "codegen/ir/machine.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/Vector/IR/VectorOps.h>

#include <numeric>

#include "codegen/ir/emit.h"

namespace kvx::ir {
namespace {

namespace gpu = mlir::gpu;

template <class Range>
mlir::Value gather(const Range& scalars) {
  const auto values = llvm::map_to_vector(scalars, [](Scalar scalar) { return scalar.value; });
  if (values.size() == 1) return values[0];
  const auto type = mlir::VectorType::get(std::ssize(values), values[0].getType());
  return fold<mlir::vector::FromElementsOp>(type, values);
}

mlir::Value element(mlir::Value vector, std::int64_t index) {
  return fold<mlir::vector::ExtractOp>(vector, index);
}

template <class Op>
I32 coordinate() {
  return I32(fold<mlir::arith::IndexCastUIOp>(builder().getI32Type(), fold<Op>(gpu::Dimension::x)));
}

F32 shuffleBy(gpu::ShuffleMode mode, F32 number, I32 operand) {
  auto op = emit<gpu::ShuffleOp>(bitsOf(number).value, operand.value, I32(kLanes).value, mode);
  return fromBits(I32(op.getShuffleResult()));
}

}  // namespace

Address Address::shared(I32 offset) {
  Address address;
  address.value_ = offset.value;
  return address;
}

Address Address::operator+(I32 bytes) const {
  if (value_.getType().isInteger(32)) return shared(I32(value_) + bytes);
  return device() + widen(bytes);
}

Address Address::at(I32 index, I32 elementBytes) const {
  return device() + widen(index) * widen(elementBytes);
}

Words loadWords(Address from, int count, Access access) {
  const int width = std::gcd(count, 4);
  const mlir::Type word = builder().getI32Type();
  const mlir::Type type = width == 1 ? word : mlir::VectorType::get(width, word);
  Words words;
  for (int first = 0; first < count; first += width) {
    const mlir::Value loaded = emit<lane::LoadOp>(type, (from + 4 * first).value(), access, false);
    for (int i = 0; i < width; ++i) words.emplace_back(width == 1 ? loaded : element(loaded, i));
  }
  return words;
}

std::vector<F32> loadFloats(Address from, int count, Access access) {
  std::vector<F32> floats;
  for (const I32 word : loadWords(from, count, access)) floats.push_back(fromBits(word));
  return floats;
}

void storeWords(Address to, const Words& words) {
  const int count = static_cast<int>(words.size());
  const int width = std::gcd(count, 4);
  for (int first = 0; first < count; first += width) {
    const mlir::Value part = gather(llvm::ArrayRef(words).slice(first, width));
    emit<lane::StoreOp>((to + 4 * first).value(), part, false);
  }
}

void storeFloats(Address to, const std::vector<F32>& floats) {
  Words words;
  for (const F32 number : floats) words.push_back(bitsOf(number));
  storeWords(to, words);
}

I64 loadAddress(Address from) {
  const Words halves = loadWords(from, 2);
  return join(halves[0], halves[1]);
}

I32 loadHalf(Address from, Access access) {
  return I32(fold<lane::LoadOp>(builder().getI32Type(), from.value(), access, true));
}

void storeHalf(Address to, I32 half) { emit<lane::StoreOp>(to.value(), half.value, true); }

F32 loadNumber(FloatType type, Address from) {
  return type == FloatType::F32 ? loadFloat(from) : unpack(type, loadHalf(from), 0);
}

void storeNumber(FloatType type, Address to, F32 number) {
  if (type == FloatType::F32) {
    store(to, number);
  } else {
    storeHalf(to, pack(type, number, 0.0F));
  }
}

I32 atomic(lane::Atomic kind, Address at, I32 operand) {
  return I32(fold<lane::AtomicOp>(kind, at.value(), operand.value));
}

void discard(Address line) { emit<lane::DiscardOp>(line.value()); }

I32 acquire(Address at) { return I32(fold<lane::AcquireOp>(at.value())); }

void fence() { emit<lane::FenceOp>(); }

I32 threadId() { return coordinate<gpu::ThreadIdOp>(); }
I32 blockId() { return coordinate<gpu::BlockIdOp>(); }
I32 gridSize() { return coordinate<gpu::GridDimOp>(); }
void syncBlock() { emit<gpu::BarrierOp>(); }
void syncShared() { emit<lane::SyncSharedOp>(); }
void syncSharedInWarp() { emit<lane::SyncSharedInWarpOp>(); }

I32 subgroupId() {
  const mlir::Value index = fold<gpu::SubgroupIdOp>(mlir::IntegerAttr());
  return I32(fold<mlir::arith::IndexCastUIOp>(builder().getI32Type(), index));
}
void matrixLoad(lane::Operand kind, int slot, Address from, int stride) {
  emit<lane::MatrixLoadOp>(kind, slot, from.value(), stride);
}
void matrixStore(int sum, Address to, int stride) {
  emit<lane::MatrixStoreOp>(sum, to.value(), stride);
}
void matrixClear(int sum) { emit<lane::MatrixClearOp>(sum); }
void matrixMultiply(int sum, int a, int b) { emit<lane::MatrixMultiplyOp>(sum, a, b); }
void matrixScale(int sum, int factors) { emit<lane::MatrixScaleOp>(sum, factors); }

Accumulator mma(FloatType type, const Fragment& a, const Columns& b, const Accumulator& c) {
  const mlir::Value left = gather(a);
  const mlir::Value right = gather(b);
  const mlir::Value sum = emit<lane::MmaOp>(halfOf(type), left, right, gather(c));
  return {F32(element(sum, 0)), F32(element(sum, 1)), F32(element(sum, 2)), F32(element(sum, 3))};
}

I32 transpose(I32 pair) { return I32(fold<lane::TransposeOp>(pair.value)); }

I32 permute(I32 word, int selector) {
  return I32(fold<lane::PermuteOp>(word.value, I32(selector).value));
}

I32 permute(I32 low, I32 high, int selector) {
  return I32(fold<lane::PermuteTwoOp>(low.value, high.value, I32(selector).value));
}

I32 dotBytes(I32 a, I32 b, I32 addend) {
  return I32(fold<lane::DotBytesOp>(a.value, b.value, addend.value));
}

I32 widenE4M3(I32 word) { return I32(fold<lane::WidenE4M3Op>(word.value)); }
I32 pairAdd(I32 a, I32 b) { return I32(fold<lane::PairAddOp>(a.value, b.value)); }

I32 pairFma(I32 a, I32 b, I32 addend) {
  return I32(fold<lane::PairFmaOp>(a.value, b.value, addend.value));
}

I32 andXor(I32 word, I32 mask, I32 bits) {
  return I32(fold<lane::AndXorOp>(word.value, mask.value, bits.value));
}

I32 pairMax(FloatType type, I32 a, I32 b) {
  return I32(fold<lane::PairMaxOp>(halfOf(type), a.value, b.value));
}

I32 pairProduct(FloatType type, I32 a, I32 b, Bool error) {
  return I32(fold<lane::PairProductOp>(halfOf(type), a.value, b.value, error.value));
}

F32 shuffle(F32 number, I32 fromLane) { return shuffleBy(gpu::ShuffleMode::IDX, number, fromLane); }
F32 shuffleXor(F32 number, int laneMask) {
  return shuffleBy(gpu::ShuffleMode::XOR, number, laneMask);
}
Bool anyLane(Bool condition) { return Bool(fold<lane::AnyOp>(condition.value)); }
Bool anyOfBlock(Bool condition) { return Bool(fold<lane::AnyOfBlockOp>(condition.value)); }
Bool anyOfFirstWarpgroup(Bool condition) {
  return Bool(fold<lane::AnyOfFirstWarpgroupOp>(condition.value));
}
void syncWarp() { emit<lane::SyncWarpOp>(); }

void setRegisters(int from, int to) { emit<lane::SetRegistersOp>(from, to); }

void storeMatrices(Address row, const Fragment& matrices) {
  emit<lane::StoreMatricesOp>(row.value(), gather(matrices));
}

std::vector<Accumulator> warpgroupMma(FloatType type, const std::vector<Fragment>& a, Address b,
                                      int columns, int stride, const std::vector<Accumulator>& c) {
  const auto flatten = [](const auto& arrays) {
    llvm::SmallVector<mlir::Value> values;
    for (const auto& array : arrays) {
      for (const Scalar scalar : array) values.push_back(scalar.value);
    }
    return values;
  };
  const llvm::SmallVector<mlir::Type> types(columns / 2, builder().getF32Type());
  auto op =
      emit<lane::WarpgroupMmaOp>(types, halfOf(type), flatten(a), b.value(), stride, flatten(c));
  std::vector<Accumulator> sums(columns / 8);
  for (const auto [i, sum] : llvm::enumerate(op.getSums())) sums[i / 4][i % 4] = F32(sum);
  return sums;
}

void mbarrierInit(Address mbarrier, int arrivals) {
  emit<lane::MbarrierInitOp>(mbarrier.value(), I32(arrivals).value);
}
void mbarrierArrive(Address mbarrier) { emit<lane::MbarrierArriveOp>(mbarrier.value()); }
void mbarrierWait(Address mbarrier, I32 parity) {
  emit<lane::MbarrierWaitOp>(mbarrier.value(), parity.value);
}
void copyFence() { emit<lane::CopyFenceOp>(); }
void copyBulk(Address to, Address from, int bytes, Address mbarrier, Access access) {
  if (access == Access::Streaming) {
    emit<lane::CopyBulkOnceOp>(to.value(), from.value(), I32(bytes).value, mbarrier.value());
  } else {
    emit<lane::CopyBulkOp>(to.value(), from.value(), I32(bytes).value, mbarrier.value());
  }
}
void copyAsync(Address to, Address from) { emit<lane::CopyAsyncOp>(to.value(), from.value()); }
void copyArrive(Address mbarrier) { emit<lane::CopyArriveOp>(mbarrier.value()); }

}  // namespace kvx::ir
