#include "codegen/targets/cuda/spelling.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/ADT/TypeSwitch.h>
#include <llvm/Support/FormatVariadic.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/Vector/IR/VectorOps.h>

#include <array>
#include <charconv>

#include "codegen/ir/lane.h"

namespace kvx::cuda {
namespace {

using namespace mlir;
using Spelling = std::optional<std::string>;

// T stands for the result's type, and S for its signed twin.
const llvm::StringMap<llvm::StringRef>& fixedSpellings() {
  static const llvm::StringMap<llvm::StringRef> kSpellings = {
      {"arith.addi", "$0 + $1"},
      {"arith.subi", "$0 - $1"},
      {"arith.muli", "$0 * $1"},
      {"arith.divui", "$0 / $1"},
      {"arith.remui", "$0 % $1"},
      {"arith.divsi", "T(#0 / #1)"},
      {"arith.remsi", "T(#0 % #1)"},
      {"arith.ceildivui", "$0 / $1 + T($0 % $1 != 0)"},
      {"arith.ceildivsi", "T(#0 / #1) + T(#0 % #1 != 0 && (#0 < 0) == (#1 < 0))"},
      {"arith.floordivsi", "T(#0 / #1) - T(#0 % #1 != 0 && (#0 < 0) != (#1 < 0))"},
      {"arith.andi", "$0 & $1"},
      {"arith.ori", "$0 | $1"},
      {"arith.xori", "$0 ^ $1"},
      {"arith.shli", "$0 << $1"},
      {"arith.shrui", "$0 >> $1"},
      {"arith.shrsi", "T(#0 >> $1)"},
      {"arith.minui", "$0 < $1 ? $0 : $1"},
      {"arith.maxui", "$0 > $1 ? $0 : $1"},
      {"arith.minsi", "#0 < #1 ? $0 : $1"},
      {"arith.maxsi", "#0 > #1 ? $0 : $1"},
      {"arith.extui", "T($0)"},
      {"arith.extsi", "T(#0)"},
      {"arith.trunci", "T($0)"},
      {"arith.index_castui", "T($0)"},
      {"arith.index_cast", "T(#0)"},
      {"arith.select", "$0 ? $1 : $2"},
      {"arith.addf", "$0 + $1"},
      {"arith.subf", "$0 - $1"},
      {"arith.mulf", "$0 * $1"},
      // A dividend of zero would send the whole warp through the division's slow subroutine.
      {"arith.divf", "($0 == 0 ? T(0x1p-30) : $0) / $1 * ($0 == 0 ? $0 : T(1))"},
      {"arith.negf", "-$0"},
      {"arith.minnumf", "fminf($0, $1)"},
      {"arith.maxnumf", "fmaxf($0, $1)"},
      {"arith.uitofp", "float($0)"},
      {"arith.sitofp", "float(#0)"},
      {"arith.fptoui", "T($0)"},
      {"arith.fptosi", "T(S($0))"},
      {"math.fma", "fmaf($0, $1, $2)"},
      {"math.absf", "fabsf($0)"},
      {"math.floor", "floorf($0)"},
      {"math.ceil", "ceilf($0)"},
      {"math.trunc", "truncf($0)"},
      {"math.round", "roundf($0)"},
      {"math.roundeven", "rintf($0)"},
      {"math.sqrt", "sqrtf($0)"},
      {"math.copysign", "copysignf($0, $1)"},
      {"ub.poison", "T{}"},
      {"gpu.barrier", "sync_block()"},
      {"lane.fence", "fence()"},
      {"lane.exp2", "exp2_fast($0)"},
      {"lane.log2", "log2_fast($0)"},
  };
  return kSpellings;
}

// In the order of arith's predicates.
constexpr std::array kIntegerComparisons = {"$0 == $1", "$0 != $1", "#0 < #1", "#0 <= #1",
                                            "#0 > #1",  "#0 >= #1", "$0 < $1", "$0 <= $1",
                                            "$0 > $1",  "$0 >= $1"};
constexpr std::array kFloatComparisons = {"false",
                                          "$0 == $1",
                                          "$0 > $1",
                                          "$0 >= $1",
                                          "$0 < $1",
                                          "$0 <= $1",
                                          "$0 < $1 || $0 > $1",
                                          "$0 == $0 && $1 == $1",
                                          "!($0 < $1 || $0 > $1)",
                                          "!($0 <= $1)",
                                          "!($0 < $1)",
                                          "!($0 >= $1)",
                                          "!($0 > $1)",
                                          "$0 != $1",
                                          "$0 != $0 || $1 != $1",
                                          "true"};

int64_t lengthOf(Type type) {
  const auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.getNumElements() : 1;
}

std::string operand(int64_t index) { return "$" + std::to_string(index); }
std::string member(int64_t vector, int64_t index) { return operand(vector) + "." + "xyzw"[index]; }

std::string list(int64_t count, llvm::function_ref<std::string(int64_t)> element) {
  return llvm::join(llvm::map_to_vector(llvm::seq(count), element), ", ");
}

std::string aggregate(Type type, llvm::function_ref<std::string(int64_t)> element) {
  return spellType(type) + "{" + list(lengthOf(type), element) + "}";
}

std::string call(const llvm::Twine& name, Operation* op) {
  return (name + "(" + list(op->getNumOperands(), operand) + ")").str();
}

std::string accessWidth(bool half, Type words) {
  return half ? "_half" : std::to_string(lengthOf(words));
}

bool isShared(Value address) { return address.getType().isInteger(32); }

// The prelude names most wrappers after their operation and its element type.
Spelling spellLaneOperation(Operation* op) {
  const llvm::StringRef name = op->getName().stripDialect();
  return llvm::TypeSwitch<Operation*, Spelling>(op)
      .Case([&](lane::LoadOp load) {
        return call(name + accessWidth(load.getHalf(), load.getType()) + "_" +
                        (isShared(load.getAddress()) ? "shared" : stringifyEnum(load.getAccess())),
                    op);
      })
      .Case([&](lane::StoreOp store) {
        return call(name + accessWidth(store.getHalf(), store.getValue().getType()) +
                        (isShared(store.getAddress()) ? "_shared" : ""),
                    op);
      })
      .Case([&](lane::AtomicOp atomic) {
        return call(name + "_" + stringifyEnum(atomic.getKind()), op);
      })
      .Case([&](lane::SetRegistersOp set) {
        return llvm::formatv("{0}<{1}, {2}>()", name, set.getFrom(), set.getTo()).str();
      })
      .Default([&](Operation*) {
        const auto element = op->getAttrOfType<lane::HalfAttr>("element");
        return element ? call(name + "_" + stringifyEnum(element.getValue()), op) : call(name, op);
      });
}

Spelling spellVectorOperation(Operation* op) {
  const Type type = op->getResultTypes().front();
  return llvm::TypeSwitch<Operation*, Spelling>(op)
      .Case([&](vector::FromElementsOp) { return aggregate(type, operand); })
      .Case<vector::SplatOp, vector::BroadcastOp>([&](auto) -> Spelling {
        if (isa<VectorType>(op->getOperand(0).getType())) return std::nullopt;
        return aggregate(type, [](int64_t) { return operand(0); });
      })
      .Case([&](vector::ExtractOp extract) -> Spelling {
        const auto position = extract.getStaticPosition();
        if (position.size() != 1 || position[0] < 0) return std::nullopt;
        return member(0, position[0]);
      })
      .Case([&](vector::InsertOp insert) -> Spelling {
        const auto position = insert.getStaticPosition();
        if (position.size() != 1 || position[0] < 0) return std::nullopt;
        return aggregate(type,
                         [&](int64_t i) { return i == position[0] ? operand(0) : member(1, i); });
      })
      .Default([](Operation*) { return std::nullopt; });
}

Spelling spellScalarOperation(Operation* op) {
  return llvm::TypeSwitch<Operation*, Spelling>(op)
      .Case([](arith::CmpIOp compare) {
        return kIntegerComparisons.at(static_cast<size_t>(compare.getPredicate()));
      })
      .Case([](arith::CmpFOp compare) {
        return kFloatComparisons.at(static_cast<size_t>(compare.getPredicate()));
      })
      .Case([](arith::BitcastOp cast) {
        if (cast.getType() == cast.getIn().getType()) return "$0";
        return cast.getType().isF32() ? "as_f32($0)" : "as_u32($0)";
      })
      .Case<gpu::ThreadIdOp, gpu::BlockIdOp, gpu::GridDimOp>([&](auto id) -> Spelling {
        if (id.getDimension() != gpu::Dimension::x) return std::nullopt;
        return call(op->getName().stripDialect(), op);
      })
      .Case([](gpu::ShuffleOp shuffle) -> Spelling {
        if (!shuffle.getValid().use_empty() || !shuffle.getValue().getType().isInteger(32)) {
          return std::nullopt;
        }
        if (shuffle.getMode() == gpu::ShuffleMode::IDX) return "shuffle_idx($0, $1)";
        if (shuffle.getMode() == gpu::ShuffleMode::XOR) return "shuffle_xor($0, $1)";
        return std::nullopt;
      })
      .Default([](Operation*) { return std::nullopt; });
}

std::string fillInTypes(Operation* op, llvm::StringRef spelling) {
  if (op->getNumResults() == 0) return spelling.str();
  const Type type = op->getResultTypes().front();
  // C++ converts to bool by comparing with zero, where lane IR keeps the lowest bit.
  const bool truncates =
      type.isInteger(1) && !isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp, arith::SelectOp>(op);
  const std::string name = truncates ? "u32" : spellType(type);
  std::string text;
  for (const char c : spelling) {
    text += c == 'T' ? name : c == 'S' ? "i" + name.substr(1) : std::string(1, c);
  }
  return truncates ? "((" + text + ") & 1u) != 0" : text;
}

std::string spellFloat(const llvm::APFloat& value) {
  if (!value.isNormal() && !value.isZero()) {
    return llvm::formatv("as_f32({0:x}u)", value.bitcastToAPInt().getZExtValue());
  }
  std::array<char, 32> digits{};
  std::string text(digits.data(),
                   std::to_chars(digits.begin(), digits.end(), value.convertToFloat()).ptr);
  return text + (text.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

}  // namespace

std::string spellType(Type type) {
  if (const auto vector = dyn_cast<VectorType>(type)) {
    if (vector.getRank() != 1) return "";
    const int64_t length = vector.getNumElements();
    if (vector.getElementType().isF32()) return length == 4 ? "f32x4" : "";
    const bool words = vector.getElementType().isInteger(32) && (length == 2 || length == 4);
    return words ? "u32x" + std::to_string(length) : "";
  }
  if (type.isInteger(1)) return "bool";
  if (type.isInteger(32) || type.isIndex()) return "u32";
  if (type.isInteger(64)) return "u64";
  return type.isF32() ? "float" : "";
}

std::string spellConstant(TypedAttr value) {
  if (const auto dense = dyn_cast<DenseElementsAttr>(value)) {
    return aggregate(dense.getType(), [&](int64_t i) {
      return spellConstant(cast<TypedAttr>(dense.getValues<Attribute>()[i]));
    });
  }
  if (const auto real = dyn_cast<FloatAttr>(value)) return spellFloat(real.getValue());
  const uint64_t bits = cast<IntegerAttr>(value).getValue().getZExtValue();
  if (value.getType().isInteger(1)) return bits != 0 ? "true" : "false";
  constexpr uint64_t kLikelyMask = 1 << 16;
  return (bits < kLikelyMask ? std::to_string(bits) : "0x" + llvm::utohexstr(bits, true)) +
         (value.getType().isInteger(64) ? "ull" : "u");
}

std::optional<std::string> spellOperation(Operation* op) {
  const auto isVector = llvm::IsaPred<VectorType>;
  const bool elementwise = op->hasTrait<OpTrait::Elementwise>() &&
                           llvm::any_of(op->getOperands().take_front(1).getTypes(), isVector);
  if (elementwise) return std::nullopt;
  const auto fixed = fixedSpellings().find(op->getName().getStringRef());
  if (fixed != fixedSpellings().end()) return fillInTypes(op, fixed->second);
  if (isa_and_present<lane::LaneDialect>(op->getDialect())) return spellLaneOperation(op);
  if (isa_and_present<vector::VectorDialect>(op->getDialect()) && op->getNumResults() == 1) {
    return spellVectorOperation(op);
  }
  return spellScalarOperation(op);
}

}  // namespace kvx::cuda
