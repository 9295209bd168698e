#include "codegen/library/hashes.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SHA256.h>
#include <mlir/IR/Operation.h>

namespace kvx {
namespace {

// Numbers the values in order, which leaves out their names and locations.
void describeProgram(
    llvm::raw_ostream& out, mlir::Region* program,
    llvm::DenseMap<mlir::Value, unsigned> numbers = llvm::DenseMap<mlir::Value, unsigned>()) {
  if (program == nullptr) return;
  const auto define = [&](mlir::ValueRange values) {
    for (const mlir::Value value : values) {
      numbers.try_emplace(value, numbers.size());
      out << ' ' << value.getType();
    }
  };
  out << " program";
  define(program->getArguments());
  for (mlir::Operation& op : program->getOps()) {
    out << "; " << op.getName() << op.getAttrDictionary();
    for (const mlir::Value operand : op.getOperands()) out << ' ' << numbers.lookup(operand);
    for (mlir::Region& body : op.getRegions()) describeProgram(out, &body, numbers);
    define(op.getResults());
  }
}

void describeFormat(llvm::raw_ostream& out, const Format& format) {
  out << " levels " << static_cast<int>(format.levels);
  for (const float level : format.table) out << ' ' << llvm::bit_cast<uint32_t>(level);
  if (format.scaleType) out << " scale " << static_cast<int>(*format.scaleType);
  if (format.offsetType) out << " offset " << static_cast<int>(*format.offsetType);
  describeProgram(out, format.parameters);
  describeProgram(out, format.encode);
  describeProgram(out, format.refit);
  if (format.tiesUp) out << " ties up";
}

void describeTensor(llvm::raw_ostream& out, const TensorSpec& tensor) {
  out << "\ndim " << tensor.dim << " bits " << tensor.bits << " group " << tensor.groupTokens << 'x'
      << tensor.groupChannels << " residual " << static_cast<int>(tensor.residual.kind) << ' '
      << tensor.residual.tokens;
  if (tensor.rotation) {
    out << " rotation " << tensor.rotation->size << ' ' << tensor.rotation->stride
        << (tensor.rotation->isSigned ? " signed" : "");
  }
  if (tensor.meanTokens > 0) out << " mean " << tensor.meanTokens;
  if (tensor.format) describeFormat(out, *tensor.format);
}

void describeEviction(llvm::raw_ostream& out, const Eviction& eviction) {
  out << "\nevict when " << static_cast<int>(eviction.when) << " scope "
      << static_cast<int>(eviction.scope) << (eviction.simulates ? " simulate" : "") << " window "
      << eviction.observedQueries << " every " << eviction.every << " decay "
      << llvm::bit_cast<uint32_t>(eviction.decay) << " pool " << static_cast<int>(eviction.pooling)
      << ' ' << eviction.poolSize << (eviction.hasThreshold ? " threshold" : "");
  describeProgram(out, eviction.priority);
}

}  // namespace

std::string hashBytes(llvm::StringRef bytes) {
  const auto digest = llvm::SHA256::hash(llvm::arrayRefFromStringRef(bytes));
  return llvm::toHex(llvm::ArrayRef(digest).take_front(8), /*LowerCase=*/true);
}

std::string hashShape(const LayerSpec& layer) {
  std::string text;
  llvm::raw_string_ostream out(text);
  out << "dtype " << static_cast<int>(layer.dtype) << " ratio " << layer.headRatio()
      << (layer.window != 0 ? " window" : "") << (layer.isChunked ? " chunked" : "")
      << (layer.softcap != 0 ? " softcap" : "") << (layer.sinks ? " sinks" : "")
      << (layer.isLatent ? " latent" : "") << (layer.paged ? " paged" : "");
  describeTensor(out, layer.keys);
  describeTensor(out, layer.values);
  if (layer.eviction) describeEviction(out, *layer.eviction);
  return hashBytes(text);
}

}  // namespace kvx
