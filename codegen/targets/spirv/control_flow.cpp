// MLIR's own patterns leave the results of a loop that never runs undefined, and drop the hint to
// unroll. The optimizer turns the variables made here back into values.
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/IR/IRMapping.h>
#include <mlir/IR/ImplicitLocOpBuilder.h>

#include "codegen/ir/lane.h"
#include "codegen/targets/spirv/lowering.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using Values = llvm::SmallVector<Value>;
using Builder = llvm::function_ref<void()>;

// SPIR-V can only ask for all of a loop to be unrolled, or none of it.
spirv::LoopControl loopControlOf(scf::ForOp op) {
  const auto unroll = op->getAttrOfType<IntegerAttr>(lane::kUnroll);
  if (!unroll) return spirv::LoopControl::DontUnroll;
  const auto trips = constantTripCount(op.getLowerBound(), op.getUpperBound(), op.getStep());
  const bool whole = trips && *trips <= unroll.getValue().getSExtValue();
  return whole ? spirv::LoopControl::Unroll : spirv::LoopControl::None;
}

class Lowering {
 public:
  explicit Lowering(Operation* op) : op_(op), builder_(op->getLoc(), op) {}

  void lower(scf::IfOp op) {
    const Values results = declare(op.getResultTypes());
    const auto thenArm = [&] { store(results, absorb(*op.thenBlock(), {})); };
    const auto elseArm = [&] { store(results, absorb(*op.elseBlock(), {})); };
    buildSelection(op.getCondition(), thenArm, op.elseBlock() ? Builder(elseArm) : nullptr);
    finish(results);
  }

  void lower(scf::ForOp op) {
    const Values counter = declare(op.getLowerBound().getType());
    const Values carried = declare(op.getResultTypes());
    store(counter, op.getLowerBound());
    store(carried, op.getInitArgs());
    const auto test = [&]() -> Value {
      return builder_.create<spirv::SLessThanOp>(load(counter).front(), op.getUpperBound());
    };
    buildLoop(loopControlOf(op), test, [&] {
      const Value index = load(counter).front();
      Values arguments{index};
      llvm::append_range(arguments, load(carried));
      store(carried, absorb(*op.getBody(), arguments));
      store(counter, builder_.create<spirv::IAddOp>(index, op.getStep()).getResult());
    });
    finish(carried);
  }

  void lower(scf::WhileOp op) {
    const Values carried = declare(op.getInits().getTypes());
    const Values results = declare(op.getResultTypes());
    store(carried, op.getInits());
    const auto test = [&] {
      const Values conditionAndResults = copy(*op.getBeforeBody(), load(carried));
      store(results, llvm::ArrayRef(conditionAndResults).drop_front());
      return conditionAndResults.front();
    };
    buildLoop(spirv::LoopControl::DontUnroll, test,
              [&] { store(carried, absorb(*op.getAfterBody(), load(results))); });
    finish(results);
  }

 private:
  Values declare(TypeRange types) {
    return llvm::map_to_vector(types, [&](Type type) -> Value {
      constexpr auto kStorage = spirv::StorageClass::Function;
      return builder_.create<spirv::VariableOp>(spirv::PointerType::get(type, kStorage), kStorage,
                                                Value());
    });
  }

  Values load(ValueRange variables) {
    return llvm::map_to_vector(variables, [&](Value variable) -> Value {
      return builder_.create<spirv::LoadOp>(variable);
    });
  }

  void store(ValueRange variables, ValueRange values) {
    for (const auto [variable, value] : llvm::zip_equal(variables, values)) {
      builder_.create<spirv::StoreOp>(variable, value);
    }
  }

  void branch(Value condition, Block* yes, Block* no) {
    builder_.create<spirv::BranchConditionalOp>(condition, yes, ValueRange(), no, ValueRange());
  }

  // Moves an MLIR block's operations to where the builder is, and gives its terminator's operands.
  Values absorb(Block& source, ValueRange arguments) {
    for (auto [argument, value] : llvm::zip_equal(source.getArguments(), arguments)) {
      argument.replaceAllUsesWith(value);
    }
    Values yielded = source.getTerminator()->getOperands();
    source.getTerminator()->erase();
    Block* target = builder_.getInsertionBlock();
    target->getOperations().splice(target->end(), source.getOperations());
    return yielded;
  }

  // Like `absorb`, but leaves `source` as it is.
  Values copy(Block& source, ValueRange arguments) {
    IRMapping mapping;
    mapping.map(source.getArguments(), arguments);
    for (Operation& op : source.without_terminator()) builder_.clone(op, mapping);
    return llvm::map_to_vector(source.getTerminator()->getOperands(),
                               [&](Value value) { return mapping.lookupOrDefault(value); });
  }

  void buildSelection(Value condition, Builder buildThen, Builder buildElse) {
    Region& body = builder_.create<spirv::SelectionOp>(spirv::SelectionControl::None).getBody();
    const OpBuilder::InsertionGuard after(builder_);
    Block* header = builder_.createBlock(&body);
    Block* merge = builder_.createBlock(&body, body.end());
    builder_.create<spirv::MergeOp>();
    const auto buildArm = [&](Builder build) {
      if (!build) return merge;
      Block* block = builder_.createBlock(merge);
      build();
      builder_.create<spirv::BranchOp>(merge);
      return block;
    };
    Block* thenBlock = buildArm(buildThen);
    Block* elseBlock = buildArm(buildElse);
    builder_.setInsertionPointToEnd(header);
    branch(condition, thenBlock, elseBlock);
  }

  // Builds `if (test) do body while (test)`. After a test at the start of a loop, lavapipe runs the
  // body once more with no lane active, and still loads from any address that is uniform.
  void buildLoop(spirv::LoopControl control, llvm::function_ref<Value()> buildTest,
                 Builder buildBody) {
    const auto buildRepeats = [&] {
      Region& region = builder_.create<spirv::LoopOp>(control).getBody();
      const OpBuilder::InsertionGuard after(builder_);
      const auto newBlock = [&] { return builder_.createBlock(&region, region.end()); };
      const auto [entry, header, body, latch, merge] =
          std::array{newBlock(), newBlock(), newBlock(), newBlock(), newBlock()};
      builder_.create<spirv::MergeOp>();
      builder_.setInsertionPointToEnd(body);
      buildBody();
      const Value again = buildTest();
      builder_.setInsertionPointToEnd(latch);
      branch(again, header, merge);
      for (const auto& [from, to] : {std::pair{entry, header}, {header, body}, {body, latch}}) {
        builder_.setInsertionPointToEnd(from);
        builder_.create<spirv::BranchOp>(to);
      }
    };
    buildSelection(buildTest(), buildRepeats, nullptr);
  }

  void finish(ValueRange results) {
    builder_.setInsertionPoint(op_);
    op_->replaceAllUsesWith(load(results));
    op_->erase();
  }

  Operation* op_;
  ImplicitLocOpBuilder builder_;
};

}  // namespace

void lowerControlFlow(Operation* root) {
  root->walk([](Operation* op) {
    if (auto branch = dyn_cast<scf::IfOp>(op)) {
      Lowering(op).lower(branch);
    } else if (auto counted = dyn_cast<scf::ForOp>(op)) {
      Lowering(op).lower(counted);
    } else if (auto loop = dyn_cast<scf::WhileOp>(op)) {
      Lowering(op).lower(loop);
    }
  });
}

}  // namespace kvx::to_spirv
