#include "codegen/targets/spirv/lowering.h"

#include <mlir/Conversion/ArithToSPIRV/ArithToSPIRV.h>
#include <mlir/Conversion/GPUToSPIRV/GPUToSPIRV.h>
#include <mlir/Conversion/MathToSPIRV/MathToSPIRV.h>
#include <mlir/Conversion/UBToSPIRV/UBToSPIRV.h>
#include <mlir/Conversion/VectorToSPIRV/VectorToSPIRV.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/Arith/Transforms/Passes.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Dialect/SPIRV/IR/SPIRVDialect.h>
#include <mlir/Dialect/SPIRV/IR/TargetAndABI.h>
#include <mlir/Dialect/SPIRV/Transforms/SPIRVConversion.h>
#include <mlir/Dialect/Utils/StaticValueUtils.h>
#include <mlir/IR/IRMapping.h>
#include <mlir/IR/ImplicitLocOpBuilder.h>
#include <mlir/Transforms/DialectConversion.h>

#include "codegen/ir/lane.h"

namespace kvx::to_spirv {
namespace {

using namespace mlir;
using spirv::Capability;
using spirv::Extension;
using spirv::MemoryAccess;
using spirv::MemorySemantics;
using spirv::Scope;
using spirv::StorageClass;

constexpr int kWordBytes = 4;
// Above that of MLIR's patterns for the same operations.
constexpr unsigned kOwnBenefit = 10;

Value word(ImplicitLocOpBuilder& builder, int64_t value) {
  return builder.create<spirv::ConstantOp>(builder.getI32Type(),
                                           builder.getI32IntegerAttr(static_cast<int>(value)));
}

int bytesOf(Type type) {
  if (auto vector = dyn_cast<VectorType>(type)) {
    return static_cast<int>(vector.getNumElements()) * kWordBytes;
  }
  return static_cast<int>(type.getIntOrFloatBitWidth()) / 8;
}

// Lowers lane IR's operations at the builder's position.
class Machine {
 public:
  Machine(Operation* op, OpBuilder& builder)
      : module_(op->getParentOfType<spirv::ModuleOp>()),
        hasVulkanModel_(module_.getMemoryModel() == spirv::MemoryModel::Vulkan),
        builder_(op->getLoc(), builder) {}

  Value lower(lane::LoadOp op, lane::LoadOp::Adaptor operands) {
    if (isShared(operands.getAddress())) {
      const auto words = llvm::map_to_vector(
          sharedPointers(op.getAddress(), op.getType()), [&](Value pointer) -> Value {
            return builder_.create<spirv::LoadOp>(pointer, sharedAccess(), IntegerAttr());
          });
      if (words.size() == 1) return words.front();
      return builder_.create<spirv::CompositeConstructOp>(op.getType(), words);
    }
    const Type type = op.getHalf() ? builder_.getI16Type() : Type(op.getType());
    const Value pointer = devicePointer(operands.getAddress(), type, op.getAccess());
    const Value value =
        builder_.create<spirv::LoadOp>(pointer, deviceAccess(op.getAccess()), alignmentOf(type));
    return op.getHalf() ? builder_.create<spirv::UConvertOp>(op.getType(), value) : value;
  }

  Value lower(lane::StoreOp op, lane::StoreOp::Adaptor operands) {
    Value value = operands.getValue();
    if (isShared(operands.getAddress())) {
      const auto pointers = sharedPointers(op.getAddress(), value.getType());
      for (const auto [i, pointer] : llvm::enumerate(pointers)) {
        const std::array position = {static_cast<int32_t>(i)};
        builder_.create<spirv::StoreOp>(
            pointer,
            pointers.size() == 1 ? value
                                 : builder_.create<spirv::CompositeExtractOp>(value, position),
            sharedAccess(), IntegerAttr());
      }
      return {};
    }
    if (op.getHalf()) value = builder_.create<spirv::UConvertOp>(builder_.getI16Type(), value);
    const Value pointer = devicePointer(operands.getAddress(), value.getType());
    builder_.create<spirv::StoreOp>(pointer, value, deviceAccess(), alignmentOf(value.getType()));
    return {};
  }

  Value lower(lane::AtomicOp op, lane::AtomicOp::Adaptor operands) {
    const Value pointer = devicePointer(operands.getAddress(), op.getType());
    const MemorySemantics semantics = op.getKind() == lane::Atomic::Arrive
                                          ? orders(MemorySemantics::UniformMemory)
                                          : MemorySemantics::None;
    return builder_.create<spirv::AtomicIAddOp>(pointer, Scope::Device, semantics,
                                                operands.getValue());
  }

  Value lower(lane::FenceOp /*op*/, lane::FenceOp::Adaptor /*operands*/) {
    builder_.create<spirv::MemoryBarrierOp>(Scope::Device, orders(MemorySemantics::UniformMemory));
    return {};
  }

  Value lower(gpu::BarrierOp /*op*/, gpu::BarrierOp::Adaptor /*operands*/) {
    return barrier(Scope::Workgroup);
  }

  Value lower(lane::SyncSharedOp /*op*/, lane::SyncSharedOp::Adaptor /*operands*/) {
    return barrier(Scope::Workgroup, MemorySemantics::None);
  }

  Value lower(lane::SyncWarpOp /*op*/, lane::SyncWarpOp::Adaptor /*operands*/) {
    return barrier(Scope::Subgroup);
  }

  Value lower(lane::SyncSharedInWarpOp /*op*/, lane::SyncSharedInWarpOp::Adaptor /*operands*/) {
    return barrier(Scope::Subgroup, MemorySemantics::None);
  }

 private:
  static bool isShared(Value address) { return address.getType().isInteger(32); }

  // Barriers and fences order only some accesses: in GLSL's memory model the coherent ones, and in
  // Vulkan's, which cooperative matrices need, those that are not private.
  static bool isOrdered(lane::Access access) { return access != lane::Access::Streaming; }

  [[nodiscard]] MemorySemantics orders(MemorySemantics memory) const {
    const MemorySemantics flushes = MemorySemantics::MakeAvailable | MemorySemantics::MakeVisible;
    return MemorySemantics::AcquireRelease | memory |
           (hasVulkanModel_ ? flushes : MemorySemantics::None);
  }

  Value barrier(Scope scope, MemorySemantics beyondShared = MemorySemantics::UniformMemory) {
    builder_.create<spirv::ControlBarrierOp>(
        scope, scope, orders(beyondShared | MemorySemantics::WorkgroupMemory));
    return {};
  }

  // The index shows its alignment and its constant part, so that a driver can join the words into
  // one access with an immediate offset.
  llvm::SmallVector<Value> sharedPointers(Value address, Type words) {
    const int count = bytesOf(words) / kWordBytes;
    int64_t further = 0;
    while (auto sum = address.getDefiningOp<arith::AddIOp>()) {
      const std::optional<int64_t> constant = getConstantIntValue(sum.getRhs());
      if (!constant || *constant % bytesOf(words) != 0) break;
      further += *constant / kWordBytes;
      address = sum.getLhs();
    }
    const Value base =
        builder_.create<spirv::AddressOfOp>(module_.lookupSymbol<spirv::GlobalVariableOp>(kShared));
    Value first = builder_.create<arith::ShRSIOp>(address, word(builder_, 2));
    if (count > 1) first = builder_.create<arith::AndIOp>(first, word(builder_, -count));
    llvm::SmallVector<Value> pointers;
    for (int i = 0; i < count; ++i) {
      const Value index = builder_.create<spirv::IAddOp>(first, word(builder_, further + i));
      pointers.push_back(builder_.create<spirv::AccessChainOp>(base, index));
    }
    return pointers;
  }

  // Only a member of a SPIR-V struct can be decorated as coherent.
  Value devicePointer(Value address, Type type, lane::Access access = lane::Access::Plain) {
    llvm::SmallVector<spirv::StructType::MemberDecorationInfo> decorations;
    if (isOrdered(access) && !hasVulkanModel_) {
      decorations.emplace_back(0, 0, spirv::Decoration::Coherent, 0);
    }
    const Type structType = spirv::StructType::get({type}, {0}, decorations);
    const Value pointer = builder_.create<spirv::ConvertUToPtrOp>(
        spirv::PointerType::get(structType, StorageClass::PhysicalStorageBuffer), address);
    return builder_.create<spirv::AccessChainOp>(pointer, word(builder_, 0));
  }

  spirv::MemoryAccessAttr deviceAccess(lane::Access access = lane::Access::Plain) {
    MemoryAccess flags = MemoryAccess::Aligned;
    if (access == lane::Access::Coherent) flags = flags | MemoryAccess::Volatile;
    if (isOrdered(access) && hasVulkanModel_) flags = flags | MemoryAccess::NonPrivatePointer;
    return builder_.getAttr<spirv::MemoryAccessAttr>(flags);
  }

  spirv::MemoryAccessAttr sharedAccess() {
    if (!hasVulkanModel_) return {};
    return builder_.getAttr<spirv::MemoryAccessAttr>(MemoryAccess::NonPrivatePointer);
  }

  IntegerAttr alignmentOf(Type type) { return builder_.getI32IntegerAttr(bytesOf(type)); }

  spirv::ModuleOp module_;
  bool hasVulkanModel_;
  ImplicitLocOpBuilder builder_;
};

template <typename Op>
struct MachinePattern : OpConversionPattern<Op> {
  using OpConversionPattern<Op>::OpConversionPattern;
  LogicalResult matchAndRewrite(Op op, typename Op::Adaptor operands,
                                ConversionPatternRewriter& rewriter) const override {
    if (const Value result = Machine(op, rewriter).lower(op, operands)) {
      rewriter.replaceOp(op, result);
    } else {
      rewriter.eraseOp(op);
    }
    return success();
  }
};

template <typename From, typename To>
struct RenamePattern : OpConversionPattern<From> {
  using OpConversionPattern<From>::OpConversionPattern;
  LogicalResult matchAndRewrite(From op, typename From::Adaptor operands,
                                ConversionPatternRewriter& rewriter) const override {
    rewriter.replaceOpWithNewOp<To>(op, op.getType(), operands.getOperands());
    return success();
  }
};

// Vulkan leaves OpSRem undefined for negative operands, and MLIR's way round that gives the most
// negative number's remainder the wrong sign.
struct RemainderPattern : OpConversionPattern<arith::RemSIOp> {
  using OpConversionPattern::OpConversionPattern;
  LogicalResult matchAndRewrite(arith::RemSIOp op, OpAdaptor operands,
                                ConversionPatternRewriter& rewriter) const override {
    const Value quotient =
        rewriter.create<spirv::SDivOp>(op.getLoc(), operands.getLhs(), operands.getRhs());
    const Value whole = rewriter.create<spirv::IMulOp>(op.getLoc(), quotient, operands.getRhs());
    rewriter.replaceOpWithNewOp<spirv::ISubOp>(op, operands.getLhs(), whole);
    return success();
  }
};

LogicalResult convertOperations(spirv::FuncOp function, spirv::TargetEnvAttr environment) {
  MLIRContext* context = function.getContext();
  const SPIRVTypeConverter types(environment);
  RewritePatternSet patterns(context);
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  arith::populateArithToSPIRVPatterns(types, patterns);
  populateMathToSPIRVPatterns(types, patterns);
  populateVectorToSPIRVPatterns(types, patterns);
  populateGPUToSPIRVPatterns(types, patterns);
  ub::populateUBToSPIRVConversionPatterns(types, patterns);
  patterns.add<MachinePattern<lane::LoadOp>, MachinePattern<lane::StoreOp>,
               MachinePattern<lane::AtomicOp>, MachinePattern<lane::FenceOp>,
               MachinePattern<gpu::BarrierOp>, MachinePattern<lane::SyncWarpOp>,
               MachinePattern<lane::SyncSharedOp>, MachinePattern<lane::SyncSharedInWarpOp>,
               RemainderPattern, RenamePattern<lane::Exp2Op, spirv::GLExp2Op>,
               RenamePattern<lane::Log2Op, spirv::GLLog2Op>,
               RenamePattern<arith::MinNumFOp, spirv::GLFMinOp>,
               RenamePattern<arith::MaxNumFOp, spirv::GLFMaxOp>>(types, context, kOwnBenefit);
  const auto target = SPIRVConversionTarget::get(environment);
  return applyFullConversion(function, *target, std::move(patterns));
}

// The arguments are push constants, laid out as C lays out a struct.
void loadArguments(ValueRange arguments, ImplicitLocOpBuilder& atModule,
                   ImplicitLocOpBuilder& atEntry, IRMapping& mapping) {
  if (arguments.empty()) return;
  llvm::SmallVector<spirv::StructType::OffsetInfo> offsets;
  uint64_t end = 0;
  for (const Type type : arguments.getTypes()) {
    offsets.push_back(llvm::alignTo(end, bytesOf(type)));
    end = offsets.back() + bytesOf(type);
  }
  const Type structType = spirv::StructType::get(llvm::to_vector(arguments.getTypes()), offsets);
  const Value base = atEntry.create<spirv::AddressOfOp>(atModule.create<spirv::GlobalVariableOp>(
      spirv::PointerType::get(structType, StorageClass::PushConstant), "arguments"));
  for (const auto [i, argument] : llvm::enumerate(arguments)) {
    const Value index = word(atEntry, static_cast<int64_t>(i));
    const Value pointer = atEntry.create<spirv::AccessChainOp>(base, index);
    mapping.map(argument, atEntry.create<spirv::LoadOp>(pointer).getResult());
  }
}

LogicalResult checkSharedAccesses(LaneKernel kernel) {
  const auto check = [&](Operation* op) {
    if (!isa<lane::LoadOp, lane::StoreOp>(op) || op->getOperand(0).getType().isInteger(64) ||
        (kernel.sharedBytes > 0 && !op->hasAttr("half"))) {
      return WalkResult::advance();
    }
    op->emitOpError() << "needs " << lane::kSharedBytes << ", and whole words of it";
    return WalkResult::interrupt();
  };
  return failure(kernel.function.walk(check).wasInterrupted());
}

void declareEntryPoint(spirv::ModuleOp module, spirv::FuncOp function, int threads) {
  auto builder = ImplicitLocOpBuilder::atBlockEnd(function.getLoc(), module.getBody());
  llvm::SmallVector<Attribute> globals;
  for (auto global : module.getOps<spirv::GlobalVariableOp>()) {
    globals.push_back(SymbolRefAttr::get(global));
  }
  builder.create<spirv::EntryPointOp>(spirv::ExecutionModel::GLCompute, function, globals);
  builder.create<spirv::ExecutionModeOp>(function, spirv::ExecutionMode::LocalSize,
                                         llvm::ArrayRef{threads, 1, 1});
  // Otherwise a driver may assume that there are no infinities, and masked logits are infinite.
  builder.create<spirv::ExecutionModeOp>(function, spirv::ExecutionMode::SignedZeroInfNanPreserve,
                                         llvm::ArrayRef{32});
}

spirv::VerCapExtAttr requirementsOf(LaneKernel kernel, const Target& target) {
  llvm::SmallVector<Capability> capabilities{Capability::Shader,
                                             Capability::Int64,
                                             Capability::Int16,
                                             Capability::StorageBuffer16BitAccess,
                                             Capability::PhysicalStorageBufferAddresses,
                                             Capability::SignedZeroInfNanPreserve};
  llvm::SmallVector<Extension> extensions;
  if (target.widensHalves) capabilities.push_back(Capability::Float16);
  if (target.hasMemoryModel) {
    capabilities.append({Capability::VulkanMemoryModel, Capability::VulkanMemoryModelDeviceScope});
  }
  if (target.subgroupSize > 0) capabilities.push_back(Capability::GroupNonUniform);
  if (target.hasShuffles) {
    capabilities.append({Capability::GroupNonUniformVote, Capability::GroupNonUniformShuffle});
  }
  const auto multiplies = [](lane::MatrixMultiplyOp /*op*/) { return WalkResult::interrupt(); };
  if (target.f16Matrix || kernel.function.walk(multiplies).wasInterrupted()) {
    capabilities.push_back(Capability::CooperativeMatrixKHR);
    extensions.push_back(Extension::SPV_KHR_cooperative_matrix);
    const auto isBf16 = [](lane::MmaOp op) {
      return op.getElement() == lane::Half::BF16 ? WalkResult::interrupt() : WalkResult::advance();
    };
    if (kernel.function.walk(isBf16).wasInterrupted()) {
      capabilities.append({Capability::BFloat16TypeKHR, Capability::BFloat16CooperativeMatrixKHR});
      extensions.push_back(Extension::SPV_KHR_bfloat16);
    }
  }
  return spirv::VerCapExtAttr::get(spirv::Version::V_1_5, capabilities, extensions,
                                   kernel.function.getContext());
}

// MLIR's legality checks do not know that the added extensions are part of SPIR-V 1.5, or that
// cooperative matrices need no later version.
spirv::TargetEnvAttr environmentOf(spirv::VerCapExtAttr requirements) {
  auto extensions = llvm::to_vector(requirements.getExtensions());
  extensions.append({Extension::SPV_KHR_physical_storage_buffer, Extension::SPV_KHR_16bit_storage});
  MLIRContext* context = requirements.getContext();
  return spirv::TargetEnvAttr::get(
      spirv::VerCapExtAttr::get(spirv::Version::V_1_6,
                                llvm::to_vector(requirements.getCapabilities()), extensions,
                                context),
      spirv::getDefaultResourceLimits(context));
}

}  // namespace

OwningOpRef<spirv::ModuleOp> lowerKernel(LaneKernel kernel, const Target& target) {
  if (failed(checkSharedAccesses(kernel))) return {};
  MLIRContext* context = kernel.function.getContext();
  context->loadDialect<spirv::SPIRVDialect>();
  const spirv::VerCapExtAttr requirements = requirementsOf(kernel, target);
  ImplicitLocOpBuilder atModule(kernel.function.getLoc(), context);
  OwningOpRef<spirv::ModuleOp> module = atModule.create<spirv::ModuleOp>(
      spirv::AddressingModel::PhysicalStorageBuffer64,
      target.hasMemoryModel ? spirv::MemoryModel::Vulkan : spirv::MemoryModel::GLSL450,
      requirements);
  atModule.setInsertionPointToEnd(module->getBody());
  auto function =
      atModule.create<spirv::FuncOp>(kernel.function.getName(), atModule.getFunctionType({}, {}));
  atModule.setInsertionPoint(function);
  if (kernel.sharedBytes > 0) {
    const Type words = spirv::ArrayType::get(atModule.getI32Type(),
                                             llvm::divideCeil(kernel.sharedBytes, kWordBytes));
    atModule.create<spirv::GlobalVariableOp>(
        spirv::PointerType::get(words, StorageClass::Workgroup), kShared);
  }

  auto atEntry = ImplicitLocOpBuilder::atBlockEnd(function.getLoc(), function.addEntryBlock());
  IRMapping mapping;
  loadArguments(kernel.function.getArguments(), atModule, atEntry, mapping);
  for (Operation& op : kernel.function.getBody().front()) atEntry.clone(op, mapping);

  if (target.widensHalves) expandHalves(function);
  if (target.hasShuffles) expandSubgroups(function, target);
  if (target.opaqueMatrix) expandMatrices(function, *target.opaqueMatrix);
  expandRounding(function, target);
  lowerControlFlow(function);
  if (failed(convertOperations(function, environmentOf(requirements)))) return {};
  function.walk([&](Operation* op) {
    if (isa<spirv::FAddOp, spirv::FSubOp, spirv::FMulOp, spirv::FDivOp, spirv::GLFmaOp>(op)) {
      op->setAttr("no_contraction", atModule.getUnitAttr());
    }
  });
  declareEntryPoint(*module, function, kernel.threads);
  return module;
}

}  // namespace kvx::to_spirv
