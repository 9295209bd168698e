// Cooperative matrices that are only loaded, multiplied and stored, so that their lanes do not
// matter.
#include <llvm/ADT/TypeSwitch.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/IR/ImplicitLocOpBuilder.h>

#include <map>

#include "codegen/ir/lane.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using lane::Operand;
using spirv::CooperativeMatrixLayoutKHR;
using spirv::CooperativeMatrixUseKHR;

class MatrixSlots {
 public:
  MatrixSlots(spirv::FuncOp function, vulkan::TileShape shape)
      : function_(function), shape_(shape), builder_(function.getLoc(), function.getContext()) {}

  void expand(Operation* op) {
    builder_.setInsertionPoint(op);
    llvm::TypeSwitch<Operation*>(op)
        .Case<lane::MatrixLoadOp, lane::MatrixStoreOp, lane::MatrixClearOp, lane::MatrixMultiplyOp,
              lane::MatrixScaleOp>([&](auto known) {
          lower(known);
          op->erase();
        });
  }

 private:
  void lower(lane::MatrixLoadOp op) {
    const auto layout = op.getKind() == Operand::A ? CooperativeMatrixLayoutKHR::RowMajor
                                                   : CooperativeMatrixLayoutKHR::ColumnMajor;
    const Value pointer = pointerTo(op.getAddress());
    set(op.getKind(), op.getSlot(),
        builder_.create<spirv::KHRCooperativeMatrixLoadOp>(typeOf(op.getKind()), pointer, layout,
                                                           word(op.getStride() / 4), access(),
                                                           IntegerAttr()));
  }

  void lower(lane::MatrixStoreOp op) {
    const Value pointer = pointerTo(op.getAddress());
    const Value sum = get(Operand::Sum, op.getSlot());
    builder_.create<spirv::KHRCooperativeMatrixStoreOp>(
        pointer, sum, CooperativeMatrixLayoutKHR::ColumnMajor, word(op.getStride() / 4), access(),
        IntegerAttr());
  }

  void lower(lane::MatrixClearOp op) {
    const Value zero = builder_.create<arith::ConstantOp>(builder_.getF32FloatAttr(0));
    set(Operand::Sum, op.getSlot(),
        builder_.create<spirv::CompositeConstructOp>(typeOf(Operand::Sum), zero));
  }

  void lower(lane::MatrixMultiplyOp op) {
    const Value a = get(Operand::A, op.getA());
    const Value b = get(Operand::B, op.getB());
    set(Operand::Sum, op.getSlot(),
        builder_.create<spirv::KHRCooperativeMatrixMulAddOp>(a, b,
                                                             get(Operand::Sum, op.getSlot())));
  }

  void lower(lane::MatrixScaleOp op) {
    const Value sum = get(Operand::Sum, op.getSlot());
    set(Operand::Sum, op.getSlot(),
        builder_.create<spirv::FMulOp>(sum, get(Operand::Sum, op.getFactors())));
  }

  Type typeOf(Operand kind) {
    const auto matrix = [](Type element, uint32_t rows, uint32_t columns,
                           CooperativeMatrixUseKHR use) {
      return spirv::CooperativeMatrixType::get(element, rows, columns, spirv::Scope::Subgroup, use);
    };
    const auto [rows, columns, depth] = shape_;
    if (kind == Operand::Sum) {
      return matrix(builder_.getF32Type(), rows, columns, CooperativeMatrixUseKHR::MatrixAcc);
    }
    return kind == Operand::A
               ? matrix(builder_.getF16Type(), rows, depth, CooperativeMatrixUseKHR::MatrixA)
               : matrix(builder_.getF16Type(), depth, columns, CooperativeMatrixUseKHR::MatrixB);
  }

  Value variableOf(Operand kind, uint32_t slot) {
    Value& variable = variables_[{kind, slot}];
    if (variable) return variable;
    constexpr auto kStorage = spirv::StorageClass::Function;
    const OpBuilder::InsertionGuard guard(builder_);
    builder_.setInsertionPointToStart(&function_.front());
    return variable = builder_.create<spirv::VariableOp>(
               spirv::PointerType::get(typeOf(kind), kStorage), kStorage, nullptr);
  }
  Value get(Operand kind, uint32_t slot) {
    return builder_.create<spirv::LoadOp>(variableOf(kind, slot));
  }
  void set(Operand kind, uint32_t slot, Value matrix) {
    builder_.create<spirv::StoreOp>(variableOf(kind, slot), matrix);
  }

  Value word(uint32_t value) {
    return builder_.create<arith::ConstantOp>(builder_.getI32IntegerAttr(static_cast<int>(value)));
  }
  // A stride counts in the pointer's own elements, which are words.
  Value pointerTo(Value address) {
    auto shared =
        function_->getParentOfType<spirv::ModuleOp>().lookupSymbol<spirv::GlobalVariableOp>(
            kShared);
    const Value index = builder_.create<arith::ShRUIOp>(address, word(2));
    return builder_.create<spirv::AccessChainOp>(builder_.create<spirv::AddressOfOp>(shared),
                                                 index);
  }
  spirv::MemoryAccessAttr access() {
    return builder_.getAttr<spirv::MemoryAccessAttr>(spirv::MemoryAccess::NonPrivatePointer);
  }

  spirv::FuncOp function_;
  vulkan::TileShape shape_;
  ImplicitLocOpBuilder builder_;
  std::map<std::pair<Operand, uint32_t>, Value> variables_;
};

}  // namespace

void expandMatrices(spirv::FuncOp function, vulkan::TileShape shape) {
  MatrixSlots slots(function, shape);
  function.walk([&](Operation* op) { slots.expand(op); });
}

}  // namespace kvx::to_spirv
