#include "codegen/ir/kernel.h"

#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/IR/IRMapping.h>
#include <mlir/Pass/PassManager.h>
#include <mlir/Transforms/Passes.h>

#include "codegen/ir/emit.h"

namespace kvx::ir {
namespace {

namespace gpu = mlir::gpu;
namespace scf = mlir::scf;
using Values = llvm::SmallVector<mlir::Value>;

thread_local Kernel* currentKernel = nullptr;

// The variables that exist outside one piece of control flow.
class Scope {
 public:
  Scope() : variables_(Kernel::current().variables()), entry_(snapshot()) {}

  // Builds an MLIR block in which the variables start as `start`, and gives their final values.
  Values build(mlir::Block& block, mlir::ValueRange start, Body body) {
    const mlir::OpBuilder::InsertionGuard guard(builder());
    builder().setInsertionPointToEnd(&block);
    assign(start);
    if (body) body();
    const Values end = snapshot();
    assign(entry_);
    return end;
  }

  // Gives the MLIR block an argument for every variable, of which keepChanged leaves the needed
  // ones.
  Values addArguments(mlir::Block& block) {
    Values arguments;
    for (const mlir::Value value : entry_) {
      arguments.push_back(block.addArgument(value.getType(), builder().getLoc()));
    }
    return arguments;
  }

  void noteChanges(mlir::ValueRange start, mlir::ValueRange end) {
    changed_.resize(entry_.size());
    for (std::size_t i = 0; i < entry_.size(); ++i) {
      if (start[i] != end[i]) changed_[i] = true;
    }
  }

  [[nodiscard]] Values changed(mlir::ValueRange all) const {
    Values some;
    for (std::size_t i = 0; i < entry_.size(); ++i) {
      if (changed_[i]) some.push_back(all[i]);
    }
    return some;
  }

  void keepChanged(mlir::Block& block) const {
    const std::size_t first = block.getNumArguments() - entry_.size();
    for (std::size_t i = entry_.size(); i-- > 0;) {
      if (changed_[i]) continue;
      block.getArgument(first + i).replaceAllUsesWith(entry_[i]);
      block.eraseArgument(first + i);
    }
  }

  void takeResults(mlir::ValueRange results) {
    std::size_t next = 0;
    for (std::size_t i = 0; i < entry_.size(); ++i) {
      if (changed_[i]) *variables_[i] = results[next++];
    }
  }

  [[nodiscard]] const Values& entry() const { return entry_; }

 private:
  [[nodiscard]] Values snapshot() const {
    Values values;
    for (const mlir::Value* variable : variables_) values.push_back(*variable);
    return values;
  }

  void assign(mlir::ValueRange values) {
    for (std::size_t i = 0; i < variables_.size(); ++i) *variables_[i] = values[i];
  }

  std::vector<mlir::Value*> variables_;
  Values entry_;
  std::vector<bool> changed_;
};

template <class Op, class... Arguments>
void terminate(mlir::Block& block, const Arguments&... arguments) {
  const mlir::OpBuilder::InsertionGuard guard(builder());
  builder().setInsertionPointToEnd(&block);
  emit<Op>(arguments...);
}

}  // namespace

mlir::ImplicitLocOpBuilder& builder() { return Kernel::current().builder(); }

Kernel::Kernel(mlir::MLIRContext& context) : builder_(mlir::UnknownLoc::get(&context), &context) {
  context.loadDialect<lane::LaneDialect>();
  builder_.setInsertionPointToEnd(&body_.emplaceBlock());
  currentKernel = this;
}

Kernel::~Kernel() { currentKernel = nullptr; }

Kernel& Kernel::current() { return *currentKernel; }

mlir::Value Kernel::addArgument(mlir::Type type, std::size_t offset) {
  if (offset != argumentBytes_)
    llvm::report_fatal_error("a kernel's arguments differ from the ABI");
  argumentBytes_ += type.getIntOrFloatBitWidth() / 8;
  return body_.addArgument(type, builder_.getLoc());
}

mlir::OwningOpRef<mlir::ModuleOp> Kernel::finish(llvm::StringRef name, const Launch& launch) {
  emit<gpu::ReturnOp>();
  mlir::OwningOpRef<mlir::ModuleOp> module = mlir::ModuleOp::create(builder_.getLoc());
  builder_.setInsertionPointToStart(module->getBody());
  builder_.setInsertionPointToStart(emit<gpu::GPUModuleOp>("kernels").getBody());
  auto function =
      emit<gpu::GPUFuncOp>(name, builder_.getFunctionType(body_.getArgumentTypes(), {}));
  function.getBody().takeBody(body_);
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), builder_.getUnitAttr());
  function->setAttr(lane::kThreads, builder_.getI32IntegerAttr(launch.threads));
  function->setAttr(lane::kSharedBytes, builder_.getI32IntegerAttr(launch.sharedBytes));
  function->setAttr(lane::kBlocksPerUnit, builder_.getI32IntegerAttr(launch.blocksPerUnit));

  mlir::PassManager passes(builder_.getContext());
  passes.addPass(mlir::createCSEPass());
  passes.addPass(mlir::createCanonicalizerPass());
  passes.addPass(mlir::createCSEPass());
  if (mlir::failed(passes.run(*module))) llvm::report_fatal_error("a kernel's lane IR is invalid");
  return module;
}

void when(Bool condition, Body then, Body otherwise) {
  if (const auto known = constantOf(condition)) {
    if (const Body taken = *known != 0 ? then : otherwise) taken();
    return;
  }
  Scope scope;
  mlir::Region thenRegion;
  mlir::Region elseRegion;
  const Values thenEnd = scope.build(thenRegion.emplaceBlock(), scope.entry(), then);
  const Values elseEnd = scope.build(elseRegion.emplaceBlock(), scope.entry(), otherwise);
  scope.noteChanges(scope.entry(), thenEnd);
  scope.noteChanges(scope.entry(), elseEnd);
  terminate<scf::YieldOp>(thenRegion.front(), scope.changed(thenEnd));
  terminate<scf::YieldOp>(elseRegion.front(), scope.changed(elseEnd));
  const Values results = scope.changed(thenEnd);
  auto op = emit<scf::IfOp>(mlir::TypeRange(results), condition.value, false, false);
  op.getThenRegion().takeBody(thenRegion);
  op.getElseRegion().takeBody(elseRegion);
  scope.takeResults(op.getResults());
}

void loop(I32 begin, I32 end, I32 step, llvm::function_ref<void(I32)> body, int unroll) {
  const auto span = constantOf(end - begin);
  if (const auto stride = constantOf(step); span && stride && *span > 0 && *span <= *stride) {
    body(begin);
    return;
  }
  Scope scope;
  mlir::Region region;
  mlir::Block& block = region.emplaceBlock();
  const I32 index(block.addArgument(begin.value.getType(), builder().getLoc()));
  const Values start = scope.addArguments(block);
  const Values finish = scope.build(block, start, [&] { body(index); });
  scope.noteChanges(start, finish);
  terminate<scf::YieldOp>(block, scope.changed(finish));
  scope.keepChanged(block);
  auto op = emit<scf::ForOp>(begin.value, end.value, step.value, scope.changed(scope.entry()));
  op.getRegion().takeBody(region);
  if (unroll > 1) op->setAttr(lane::kUnroll, builder().getI32IntegerAttr(unroll));
  scope.takeResults(op.getResults());
}

void loopWhile(llvm::function_ref<Bool()> condition, Body body) {
  Scope scope;
  mlir::Region before;
  mlir::Region after;
  const Values tested = scope.addArguments(before.emplaceBlock());
  const Values start = scope.addArguments(after.emplaceBlock());
  Bool proceed;
  scope.build(before.front(), tested, [&] { proceed = condition(); });
  const Values finish = scope.build(after.front(), start, body);
  scope.noteChanges(start, finish);
  terminate<scf::ConditionOp>(before.front(), proceed.value, scope.changed(tested));
  terminate<scf::YieldOp>(after.front(), scope.changed(finish));
  scope.keepChanged(before.front());
  scope.keepChanged(after.front());
  const Values initial = scope.changed(scope.entry());
  auto op = emit<scf::WhileOp>(mlir::TypeRange(initial), initial);
  op.getBefore().takeBody(before);
  op.getAfter().takeBody(after);
  scope.takeResults(op.getResults());
}

std::vector<F32> inlineRegion(mlir::Region& region, const std::vector<F32>& arguments,
                              Expander expand, mlir::IRMapping* scope) {
  mlir::IRMapping own;
  mlir::IRMapping& mapping = scope != nullptr ? *scope : own;
  for (const auto [formal, actual] : llvm::zip_equal(region.getArguments(), arguments)) {
    mapping.map(formal, actual.value);
  }
  const auto operandsOf = [&](mlir::Operation& op) {
    return llvm::map_to_vector(op.getOperands(), [&](mlir::Value v) { return mapping.lookup(v); });
  };
  for (mlir::Operation& op : region.front().without_terminator()) {
    if (const mlir::Value result = expand(op, operandsOf(op))) {
      mapping.map(op.getResult(0), result);
    } else {
      builder().clone(op, mapping)->setLoc(builder().getLoc());
    }
  }
  const Values results = operandsOf(*region.front().getTerminator());
  return {results.begin(), results.end()};
}

}  // namespace kvx::ir
