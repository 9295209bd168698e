// What a warp does together, on a device whose subgroups are 32 lanes with cooperative matrices.
#include <mlir/Dialect/SPIRV/Transforms/SPIRVConversion.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>

#include <map>

#include "codegen/ir/lane.h"
#include "codegen/targets/spirv/expander.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using namespace mlir::arith;
using spirv::CooperativeMatrixUseKHR;
using spirv::Scope;

constexpr uint32_t kLanes = 32;

class Subgroups : Expander {
 public:
  Subgroups(Operation* op, const Target& target) : Expander(op), op_(op), target_(target) {}

  Value expand() {
    if (auto mma = dyn_cast<lane::MmaOp>(op_)) return multiply(mma);
    if (auto transpose = dyn_cast<lane::TransposeOp>(op_)) return transposed(transpose.getPair());
    if (auto permute = dyn_cast<lane::PermuteOp>(op_)) return permuted(permute);
    if (auto any = dyn_cast<lane::AnyOp>(op_)) {
      return make<spirv::GroupNonUniformAnyOp>(any.getType(), Scope::Subgroup, any.getCondition());
    }
    if (auto shuffle = dyn_cast<gpu::ShuffleOp>(op_); shuffle && shuffle.getValid().use_empty()) {
      if (shuffle.getMode() == gpu::ShuffleMode::IDX) {
        return from(shuffle.getOffset(), shuffle.getValue());
      }
      if (shuffle.getMode() != gpu::ShuffleMode::XOR) return {};
      return make<spirv::GroupNonUniformShuffleXorOp>(Scope::Subgroup, shuffle.getValue(),
                                                      shuffle.getOffset());
    }
    // Vulkan does not promise that neighbouring invocations share a subgroup.
    if (isa<gpu::ThreadIdOp>(op_)) {
      const Value first = with<MulIOp>(builtIn(spirv::BuiltIn::SubgroupId), kLanes);
      return make<IndexCastUIOp>(builder_.getIndexType(), make<AddIOp>(first, lane()));
    }
    return {};
  }

 private:
  Value builtIn(spirv::BuiltIn which) {
    return spirv::getBuiltinVariableValue(op_, which, builder_.getI32Type(), builder_);
  }
  Value lane() { return builtIn(spirv::BuiltIn::SubgroupLocalInvocationId); }
  Value from(Value lane, Value value) {
    return make<spirv::GroupNonUniformShuffleOp>(Scope::Subgroup, value, lane);
  }
  Value element(Value composite, int32_t index) {
    return make<spirv::CompositeExtractOp>(composite, llvm::ArrayRef(index));
  }

  Value matrixOf(llvm::ArrayRef<Value> elements, uint32_t columns, CooperativeMatrixUseKHR use) {
    Value matrix = make<spirv::UndefOp>(spirv::CooperativeMatrixType::get(
        elements[0].getType(), 16, columns, Scope::Subgroup, use));
    for (const auto [index, number] : llvm::enumerate(elements)) {
      const std::array position = {static_cast<int32_t>(index)};
      matrix = make<spirv::CompositeInsertOp>(number, matrix, llvm::ArrayRef(position));
    }
    return matrix;
  }

  // A matrix wider than mma.sync's has zeros in its further columns.
  Value multiply(lane::MmaOp op) {
    const bool isF16 = op.getElement() == lane::Half::F16;
    const Type half = isF16 ? builder_.getF16Type() : builder_.getBF16Type();
    const vulkan::MatrixShape& shape = (isF16 ? target_.f16Matrix : target_.bf16Matrix).value();
    const auto split = [&](Value pair, llvm::MutableArrayRef<Value> into, std::size_t first) {
      const Value halves = make<spirv::BitcastOp>(VectorType::get(2, half), pair);
      for (const int32_t index : {0, 1}) into[first + index] = element(halves, index);
    };
    std::array<Value, 8> a;
    std::vector<Value> b(shape.columns / 2);
    std::vector<Value> c(shape.columns / 2, make<BitcastOp>(builder_.getF32Type(), word(0)));
    for (int32_t i = 0; i < 4; ++i) {
      split(element(op.getA(), i), a, 2UL * shape.lanes->largeRegisters.at(i));
      c[shape.lanes->sumElements.at(i)] = element(op.getC(), i);
    }
    for (int32_t i = 0; 2L * i < std::ssize(b); ++i) {
      split(i < 2 ? element(op.getB(), i) : word(0), b, 2UL * i);
    }
    const Value left = matrixOf(a, shape.depth, CooperativeMatrixUseKHR::MatrixA);
    const Value right = matrixOf(b, shape.columns, CooperativeMatrixUseKHR::MatrixB);
    const Value sum = make<spirv::KHRCooperativeMatrixMulAddOp>(
        left, right, matrixOf(c, shape.columns, CooperativeMatrixUseKHR::MatrixAcc));
    const auto results = llvm::map_to_vector(shape.lanes->sumElements,
                                             [&](int32_t index) { return element(sum, index); });
    return make<spirv::CompositeConstructOp>(op.getType(), ValueRange(results));
  }

  // Lane 4r + c takes column r of rows 2c and 2c + 1.
  Value transposed(Value pair) {
    const Value me = lane();
    const Value first = make<AddIOp>(with<ShLIOp>(with<AndIOp>(me, 3), 3), with<ShRUIOp>(me, 3));
    const Value down = with<ShLIOp>(with<AndIOp>(me, 4), 2);
    const Value low = make<ShRUIOp>(from(first, pair), down);
    const Value high = make<ShRUIOp>(from(with<AddIOp>(first, 4), pair), down);
    return make<OrIOp>(with<AndIOp>(low, 0xffff), with<ShLIOp>(high, 16));
  }

  // Bytes that move equally far move together.
  Value permuted(lane::PermuteOp op) {
    const std::optional<int64_t> selector = getConstantIntValue(op.getSelector());
    if (!selector) return {};
    std::map<int, uint32_t> maskOfDistance;
    for (int to = 0; to < 4; ++to) {
      const int source = static_cast<int>(*selector >> 4 * to & 0xf);
      if (source < 4) maskOfDistance[8 * (to - source)] |= 0xffU << 8 * to;
    }
    Value result = word(0);
    for (const auto& [distance, mask] : maskOfDistance) {
      const Value moved = distance < 0 ? with<ShRUIOp>(op.getWord(), -distance)
                                       : with<ShLIOp>(op.getWord(), distance);
      result = make<OrIOp>(result, with<AndIOp>(moved, mask));
    }
    return result;
  }

  Operation* op_;
  const Target& target_;
};

}  // namespace

void expandSubgroups(Operation* root, const Target& target) {
  expandEach(root, [&](Operation* op) { return Subgroups(op, target).expand(); });
}

}  // namespace kvx::to_spirv
