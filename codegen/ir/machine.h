// Memory, threads and tensor cores, as a kernel's source sees them. See lane_ops.td.
#pragma once

#include <array>
#include <vector>

#include "codegen/ir/lane.h"
#include "codegen/ir/values.h"
#include "codegen/targets/target.h"

namespace kvx::ir {

// A byte address in device memory or in the thread block's shared memory.
class Address {
 public:
  Address() = default;
  Address(I64 device) : value_(device.value) {}
  static Address shared(I32 offset);

  Address operator+(I32 bytes) const;
  // The address of element `index` of an array that may be longer than 4 GiB.
  [[nodiscard]] Address at(I32 index, I32 elementBytes) const;
  [[nodiscard]] mlir::Value value() const { return value_; }
  [[nodiscard]] I64 device() const { return I64(value_); }

 private:
  mlir::Value value_;
};

using Words = std::vector<I32>;
using lane::Access;

// These use the widest accesses that `count` allows, so the address must be aligned to
// gcd(count, 4) words.
Words loadWords(Address from, int count, Access access = Access::Plain);
std::vector<F32> loadFloats(Address from, int count, Access access = Access::Plain);
void storeWords(Address to, const Words& words);
void storeFloats(Address to, const std::vector<F32>& floats);

inline I32 loadWord(Address from) { return loadWords(from, 1)[0]; }
inline F32 loadFloat(Address from) { return fromBits(loadWord(from)); }
I64 loadAddress(Address from);
inline void store(Address to, I32 word) { storeWords(to, {word}); }
inline void store(Address to, F32 number) { store(to, bitsOf(number)); }

// In device memory only.
I32 loadHalf(Address from, Access access = Access::Plain);
void storeHalf(Address to, I32 half);
F32 loadNumber(FloatType type, Address from);
void storeNumber(FloatType type, Address to, F32 number);
I32 atomic(lane::Atomic kind, Address at, I32 operand);
I32 acquire(Address at);
void fence();

// Only on a target that discards lines.
inline constexpr int kDiscardedBytes = 128;
void discard(Address line);

I32 threadId();
I32 blockId();
I32 gridSize();
void syncBlock();
void syncShared();

// Only on a target that has mma.
using Fragment = std::array<I32, 4>;
using Columns = std::array<I32, 2>;
using Accumulator = std::array<F32, 4>;
Accumulator mma(FloatType type, const Fragment& a, const Columns& b, const Accumulator& c);
I32 transpose(I32 pair);
I32 permute(I32 word, int selector);
I32 pairAdd(I32 a, I32 b);
I32 pairFma(I32 a, I32 b, I32 addend);
I32 andXor(I32 word, I32 mask, I32 bits);
I32 pairMax(FloatType type, I32 a, I32 b);
I32 pairProduct(FloatType type, I32 a, I32 b, Bool error);
F32 shuffle(F32 number, I32 fromLane);
inline I32 shuffle(I32 word, I32 fromLane) { return bitsOf(shuffle(fromBits(word), fromLane)); }
inline I64 shuffle(I64 words, I32 fromLane) {
  return join(shuffle(lowWord(words), fromLane), shuffle(highWord(words), fromLane));
}
F32 shuffleXor(F32 number, int laneMask);
Bool anyLane(Bool condition);
Bool anyOfFirstWarpgroup(Bool condition);
Bool anyOfBlock(Bool condition);
void syncWarp();
void syncSharedInWarp();

// Only with opaque matrices. The numbers name slots.
I32 subgroupId();
void matrixLoad(lane::Operand kind, int slot, Address from, int stride);
void matrixStore(int sum, Address to, int stride);
void matrixClear(int sum);
void matrixMultiply(int sum, int a, int b);
void matrixScale(int sum, int factors);

// Only on a target that has byte instructions.
I32 permute(I32 low, I32 high, int selector);
I32 dotBytes(I32 a, I32 b, I32 addend);

// Only on a target that widens E4M3.
I32 widenE4M3(I32 word);

// Only with warpgroups. The result has an accumulator for each 8 columns, and so has `c`, unless it
// is empty.
void setRegisters(int from, int to);
void storeMatrices(Address row, const Fragment& matrices);
std::vector<Accumulator> warpgroupMma(FloatType type, const std::vector<Fragment>& a, Address b,
                                      int columns, int stride, const std::vector<Accumulator>& c);

// Only with page copies.
void mbarrierInit(Address mbarrier, int arrivals);
void mbarrierArrive(Address mbarrier);
void mbarrierWait(Address mbarrier, I32 parity);
void copyFence();
void copyBulk(Address to, Address from, int bytes, Address mbarrier, Access access);
void copyAsync(Address to, Address from);
void copyArrive(Address mbarrier);

}  // namespace kvx::ir
