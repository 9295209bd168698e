#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/Format.h>
#include <llvm/Support/FormatVariadic.h>

#include "codegen/embedded.h"
#include "codegen/kernels/shared_layout.h"
#include "codegen/library/hashes.h"
#include "codegen/library/package.h"
#include "codegen/library/policy.h"
#include "codegen/library/step_cost.h"

namespace kvx {
namespace {

using llvm::formatv;

// C compilers read string literals many times faster than lists of numbers.
void printLiteral(llvm::raw_ostream& out, llvm::StringRef bytes) {
  constexpr size_t kLineBytes = 96;
  out << '"';
  for (const auto [i, byte] : llvm::enumerate(bytes.bytes())) {
    if (i != 0 && i % kLineBytes == 0) out << "\"\n    \"";
    // A question mark could start a trigraph.
    if (llvm::isPrint(static_cast<char>(byte)) && byte != '"' && byte != '\\' && byte != '?') {
      out << byte;
    } else {
      const auto digit = [&](int shift) { return static_cast<char>('0' + ((byte >> shift) & 7)); };
      out << '\\' << digit(6) << digit(3) << digit(0);
    }
  }
  out << '"';
}

void printText(llvm::raw_ostream& out, llvm::StringRef field, llvm::StringRef text) {
  out << '.' << field << " = ";
  printLiteral(out, text);
  out << ", ";
}

void printBytes(llvm::raw_ostream& out, llvm::StringRef kind, size_t image, llvm::StringRef bytes) {
  if (bytes.empty()) return;
  out << "static _Alignas(16) const char " << kind << image << "[] =\n    ";
  printLiteral(out, bytes);
  out << ";\n";
}

void printClass(llvm::raw_ostream& out, const LayerSpec& layer, const std::string& similarShape) {
  const kvx_abi_layer_class described = describeLayer(layer);
  out << "  {.struct_size = sizeof(kvx_abi_layer_class), ";
  printText(out, "shape", hashShape(layer));
  if (!similarShape.empty()) printText(out, "similar_shape", similarShape);
  out << formatv(".q_heads = {0}, .kv_heads = {1},\n   .page_layout_version = {2}, .tensors = {{\n",
                 described.q_heads, described.kv_heads, described.page_layout_version);
  for (const kvx_abi_tensor& tensor : described.tensors) {
    out << formatv(
        "     {{.dim = {0}, .bits = {1}, .group_tokens = {2}, .residual_kind = {3}, "
        ".residual_tokens = {4}, .page_bytes = {5}, .spare_tokens = {6}, "
        ".never_leads = {7}},\n",
        tensor.dim, tensor.bits, tensor.group_tokens, tensor.residual_kind, tensor.residual_tokens,
        tensor.page_bytes, tensor.spare_tokens, tensor.never_leads);
  }
  out << formatv("   }, .page_tokens = {0}, .page_bytes = {1}, .window = {2}, .has_sinks = {3},\n",
                 described.page_tokens, described.page_bytes, described.window, described.has_sinks)
      << llvm::format("   .scale = %af, .softcap = %af, .exact_first = %u,\n", described.scale,
                      described.softcap, described.exact_first)
      << formatv("   .is_chunked = {0}, .is_latent = {1}},\n", described.is_chunked,
                 described.is_latent);
}

void printKernel(llvm::raw_ostream& out, const CacheSpec& cache, const CompiledKernel& kernel,
                 const Image& image) {
  const KernelRequest& request = kernel.request;
  const int layerClass = request.layerClass.value_or(0);
  out << "  {.struct_size = sizeof(kvx_abi_kernel), ";
  printText(out, "target", request.target.name);
  printText(out, "entry", image.entry);
  printText(out, "schedule", request.schedule ? request.schedule->text() : "");
  printText(out, "content", image.content);
  out << formatv(
      "\n   .role = KVX_ABI_{0}, .layer_class = {1}, .threads = {2}, .shared_bytes = {3}, "
      ".blocks_per_unit = {4},\n   .argument_bytes = {5}, ",
      llvm::StringRef(nameOf(request.role)).upper(), layerClass, image.threads, image.sharedBytes,
      image.blocksPerUnit, argumentBytesOf(request.role, cache.classes.front().paged));
  if (request.role == Role::Step) {
    out << formatv(
               ".queries = {0}, .partial_bytes = {1}, ", request.schedule->queries,
               partialBytes(PageLayout(cache.classes.at(layerClass)), request.schedule->queries))
        << formatv(".page_work = {0}, .shares_merge = {1:d},\n   ",
                   pageWork(cache.classes.at(layerClass), request.target, *request.schedule),
                   int{request.target.keepsBlocksRunning});
  }
  if (request.role == Role::Score) {
    out << formatv(".queries = {0}, ", scoreTileRows(request.schedule.value()));
  }
  out << formatv(".binary = IMAGE(binary{0})", kernel.image);
  if (image.hasPortablePtx()) out << formatv(", .ptx = IMAGE(ptx{0})", kernel.image);
  out << "},\n";
}

void printPolicy(llvm::raw_ostream& out, const PolicyDescription& policy) {
  out << "static const char* const signals[] = {";
  for (const llvm::StringRef signal : policy.signals) {
    printLiteral(out, signal);
    out << ", ";
  }
  out << "NULL};\n\nstatic const kvx_abi_policy policy = {\n  .struct_size = "
         "sizeof(kvx_abi_policy), ";
  printText(out, "name", policy.name);
  const kvx_abi_policy& abi = policy.abi;
  const kvx_abi_budget_request& budget = abi.budget;
  out << formatv(
             ".when = {0}, .scope = {1}, .simulates = {2}, .reads_attention = {3},\n"
             "  .reads_hints = {4}, .observed_queries = {5}, .every = {6}, .pyramid = {7}, ",
             abi.when, abi.scope, abi.simulates, abi.reads_attention, abi.reads_hints,
             abi.observed_queries, abi.every, abi.pyramid)
      << llvm::format(".sure_share = %a,\n  .budget = {.heavy_ratio = %a, .recent_ratio = %a,\n",
                      abi.sure_share, budget.heavy_ratio, budget.recent_ratio)
      << formatv(
             "    .heavy_tokens = {0}, .recent_tokens = {1}, .pin_first = {2}, .slack = {3}, "
             ".min_length = {4}, ",
             budget.heavy_tokens, budget.recent_tokens, budget.pin_first, budget.slack,
             budget.min_length)
      << llvm::format(".threshold = %af},\n", budget.threshold)
      << formatv(
             "  .ledger_words = {0}, .scratch_words = {1}, .signal_count = {2}, "
             ".signals = signals,\n  .working_words = {3}, .has_threshold = {4},\n};\n\n",
             abi.ledger_words, abi.scratch_words, abi.signal_count, abi.working_words,
             abi.has_threshold);
}

}  // namespace

std::string printLibrarySource(const CacheSpec& cache, const CompiledKernels& compiled,
                               llvm::ArrayRef<std::string> similarShapes) {
  std::string text;
  llvm::raw_string_ostream out(text);
  out << "// Generated by kvx. To build it again: cc -shared -fPIC -s library.c -o libkvx_NAME.so\n"
      << "#include \"" << kAbiHeaderName << "\"\n\n"
      << "#define IMAGE(bytes) {bytes, sizeof bytes - 1}\n";
  for (const auto [i, image] : llvm::enumerate(compiled.images)) {
    out << "\n// " << image.name << '\n';
    printBytes(out, "binary", i, image.binary);
    if (image.hasPortablePtx()) printBytes(out, "ptx", i, image.ptx);
  }

  out << "\nstatic const uint32_t class_of_layer[] = {";
  llvm::interleaveComma(cache.classOfLayer, out, [&](int index) {
    out << (index == kNoClass ? "KVX_ABI_NO_CLASS" : std::to_string(index));
  });
  out << "};\n\nstatic const kvx_abi_layer_class classes[] = {\n";
  for (const auto [layer, similar] : llvm::zip_equal(cache.classes, similarShapes)) {
    printClass(out, layer, similar);
  }
  out << "};\n\nstatic const kvx_abi_kernel kernels[] = {\n";
  for (const CompiledKernel& kernel : compiled.kernels) {
    printKernel(out, cache, kernel, compiled.images[kernel.image]);
  }

  out << "};\n\n";
  const auto policy = describePolicy(cache);
  if (policy) printPolicy(out, *policy);
  out << "static const kvx_abi_library library = {\n  .abi_version = KVX_ABI_VERSION, .struct_size "
         "= sizeof(kvx_abi_library),\n  ";
  printText(out, "name", cache.name);
  printText(out, "compiler_version", KVX_VERSION);
  if (policy) out << ".policy = &policy,";
  if (cache.classes.front().paged) out << ".paged = 1,";
  out << formatv(
      "\n  .dtype = KVX_ABI_{0},\n"
      "  .layer_count = {1}, .class_of_layer = class_of_layer,\n"
      "  .class_count = {2}, .classes = classes,\n"
      "  .kernel_count = {3}, .kernels = kernels,\n};\n\n",
      cache.classes.front().dtype == FloatType::BF16 ? "BF16" : "F16", cache.classOfLayer.size(),
      cache.classes.size(), compiled.kernels.size());
  out << "const kvx_abi_library* " KVX_ABI_QUERY_NAME
         "(uint32_t caller_abi_version) {\n"
         "  (void)caller_abi_version;\n"
         "  return &library;\n"
         "}\n";
  return text;
}

}  // namespace kvx
