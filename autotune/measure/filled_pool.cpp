#include "autotune/measure/filled_pool.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "abi/class_layout.h"
#include "runtime/api/internal.h"
#include "runtime/plan/planner.h"
#include "support/arithmetic.h"

namespace kvx::autotune {
namespace {

client::Tensor uploaded(kvx_device* device, const std::vector<uint32_t>& numbers) {
  client::Tensor tensor(device, client::kInt32, {std::ssize(numbers)});
  tensor.upload(std::as_bytes(std::span(numbers)));
  return tensor;
}

// A workload's steps of a few tokens are drafts.
uint32_t draftOf(const Workload& workload) {
  return workload.tokens <= runtime::kLongestDecodeStep ? workload.tokens - 1 : 0;
}

}  // namespace

FilledPool::FilledPool(const Rig& rig, const Variant& variant, uint32_t more)
    : rig_(rig),
      library_(variant.library),
      lengths_(rig.workload().lengths()),
      planner_(plannerFor(rig.workload().batch * rig.workload().tokens,
                          variant.schedule.empty() ? nullptr : variant.schedule.c_str())) {
  const Workload& workload = rig.workload();
  auto layout = client::sized<kvx_paged_layout>();
  client::check(kvx_paged_get_layout(library_, rig.layer(), &layout));
  std::vector<uint32_t> after, units;
  for (uint32_t& length : lengths_) {
    length += more;
    after.push_back(length + workload.tokens);
    units.push_back(divideUp(after.back(), layout.unit_tokens));
  }
  pages_ = blocksFor(units, layout.unit_bytes);
  if (layout.tail_tokens > 0) {
    tail_ = blocksFor(std::vector(workload.batch, 1U),
                      (layout.tail_tokens + draftOf(workload)) * layout.tail_row_bytes);
  }
  fill();
  work_ = plan(planner_, std::vector(workload.batch, workload.tokens), after);
}

FilledPool::Planner FilledPool::plannerFor(uint32_t rows, const char* schedule) const {
  const kvx_paged_options options{.struct_size = sizeof options,
                                  .layer = rig_.layer(),
                                  .max_requests = rig_.workload().batch,
                                  .max_rows = rows,
                                  .max_draft = draftOf(rig_.workload()),
                                  .schedule = schedule};
  kvx_paged* created = nullptr;
  client::check(kvx_paged_create(library_, rig_.device(), &options, &created));
  Handle handle(created);
  const auto bytes = static_cast<int64_t>(kvx_paged_workspace_bytes(created));
  return {std::move(handle), client::Tensor(rig_.device(), client::kBytes, {bytes})};
}

// An engine that has run for a while has its free blocks in no order.
FilledPool::Blocks FilledPool::blocksFor(const std::vector<uint32_t>& counts,
                                         uint32_t bytes) const {
  std::vector<uint32_t> blocks(std::reduce(counts.begin(), counts.end(), size_t{0}));
  std::ranges::generate(blocks, [next = 0U]() mutable { return next++; });
  std::ranges::shuffle(blocks, std::mt19937());
  const size_t width = std::ranges::max(counts);
  std::vector<uint32_t> table(counts.size() * width);
  auto next = blocks.begin();
  for (size_t request = 0; request < counts.size(); next += counts[request++]) {
    std::copy_n(next, counts[request], &table[request * width]);
  }
  return {
      {rig_.device(), client::kBytes, {std::ssize(blocks), rig_.model().kv_heads, bytes}},
      uploaded(rig_.device(), table).view(0, {std::ssize(counts), static_cast<int64_t>(width)})};
}

kvx_paged_work FilledPool::plan(const Planner& planner, const std::vector<uint32_t>& tokens,
                                const std::vector<uint32_t>& lengths) const {
  std::vector<uint32_t> starts(tokens.size() + 1);
  std::inclusive_scan(tokens.begin(), tokens.end(), starts.begin() + 1);
  const client::Tensor queryStart = uploaded(rig_.device(), starts);
  const client::Tensor seqLens = uploaded(rig_.device(), lengths);
  const kvx_paged_batch batch{.struct_size = sizeof batch,
                              .query_start = queryStart.get(),
                              .seq_lens = seqLens.get(),
                              .workspace = planner.workspace.get(),
                              .rows = starts.back(),
                              .longest_step = std::ranges::max(tokens),
                              .context = rig_.workload().context};
  auto work = client::sized<kvx_paged_work>();
  client::check(kvx_paged_plan(planner.handle.get(), &batch, nullptr, &work));
  client::check(kvx_device_wait(rig_.device(), nullptr));
  return work;
}

kvx_paged_pool FilledPool::pool() const {
  return {sizeof(kvx_paged_pool), pages_->memory.get(), pages_->table.get(),
          tail_ ? tail_->memory.get() : nullptr, tail_ ? tail_->table.get() : nullptr};
}

// A request's first write stores its whole tail, so no attention is needed.
void FilledPool::fill() const {
  const kvx_library_info& model = rig_.model();
  const uint32_t longest = std::max(std::ranges::max(lengths_), 1U);
  const Planner planner = plannerFor(longest, nullptr);
  const Prompts source = rig_.prompts(longest, Rig::kMaxSteps * Rig::kShiftElements);
  const kvx_paged_pool memory = pool();
  for (size_t request = 0; request < lengths_.size(); ++request) {
    std::vector<uint32_t> tokens(lengths_.size());
    tokens[request] = lengths_[request];
    const kvx_paged_work work = plan(planner, tokens, tokens);
    const uint64_t offset = request % Rig::kMaxSteps * Rig::kShiftElements;
    const client::Tensor k = source.k.view(offset, {longest, model.kv_heads, model.key_dim});
    const client::Tensor v = source.v.view(offset, {longest, model.kv_heads, model.value_dim});
    const kvx_step step{
        .struct_size = sizeof step, .layer = rig_.layer(), .k = k.get(), .v = v.get()};
    client::check(kvx_paged_write(planner.handle.get(), &work, &memory, &step, nullptr));
    rig_.pulse();
  }
  client::check(kvx_device_wait(rig_.device(), nullptr));
}

void FilledPool::step(const StepInputs& in, kvx_stream stream) const {
  const kvx_paged_pool memory = pool();
  const kvx_step step = rig_.describe(in);
  client::check(kvx_paged_write(planner_.handle.get(), &work_, &memory, &step, stream));
  client::check(kvx_paged_attend(planner_.handle.get(), &work_, &memory, &step, stream));
}

HeldTokens FilledPool::read(uint32_t request) const {
  const kvx_library_info& model = rig_.model();
  const uint32_t length = lengths_[request];
  if (length == 0) return {};
  std::vector<uint32_t> positions(size_t{model.kv_heads} * length);
  std::ranges::generate(positions, [&, next = size_t{0}]() mutable { return next++ % length; });
  client::DecodedCache tokens{
      .keys = {rig_.device(), client::kFloat32, {model.kv_heads, length, model.key_dim}},
      .values = {rig_.device(), client::kFloat32, {model.kv_heads, length, model.value_dim}},
      .positions = uploaded(rig_.device(), positions).view(0, {model.kv_heads, length})};
  const kvx_paged_range range{.struct_size = sizeof range,
                              .request = request,
                              .length = length,
                              .keys = tokens.keys.get(),
                              .values = tokens.values.get()};
  const kvx_paged_pool memory = pool();
  client::check(kvx_paged_read(planner_.handle.get(), &memory, &range, nullptr));
  return {length, std::move(tokens)};
}

uint64_t FilledPool::bytes() const {
  const ClassLayout layout{.abi = runtime::classOf(library_, rig_.layer())};
  double bytes = 0;
  for (const uint32_t length : lengths_) bytes += layout.visibleBytes(length);
  return static_cast<uint64_t>(bytes * rig_.model().kv_heads);
}

}  // namespace kvx::autotune
