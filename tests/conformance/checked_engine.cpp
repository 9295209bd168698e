#include "tests/conformance/checked_engine.h"

#include <algorithm>
#include <format>
#include <numeric>

#include "tests/conformance/output_error.h"

namespace kvx::conformance {
namespace {

constexpr DLDataType kBytes = {kDLUInt, 8, 1};
constexpr int kStrayEntry = 0x7654321;

int blocksFor(int tokens, int each) { return (tokens + each - 1) / each; }

// Neighbouring entries of a slot's table lie far apart, and among those of the other slots.
std::vector<int> scatteredBlocks(int slot, int width) {
  std::vector<int> table(width);
  for (int i = 0; i < width; ++i) {
    table[i] = (i % 2 == 0 ? i / 2 : width - 1 - i / 2) * CheckedEngine::kSlots + slot;
  }
  return table;
}

reference::Tokens tokensFrom(const reference::Tokens& tokens, int first, int end) {
  reference::Tokens part{.keys = {tokens.keys.columns}, .values = {tokens.values.columns}};
  for (int position = first; position < end; ++position) {
    part.positions.push_back(position);
    part.keys.append(tokens.keys[position]);
    part.values.append(tokens.values[position]);
  }
  return part;
}

}  // namespace

RawTensor::RawTensor(DLDataType type, std::vector<std::int64_t> shape, bool swapsOuterAxes,
                     std::uint8_t fill)
    : shape_(std::move(shape)), strides_(shape_.size(), 1) {
  for (std::size_t axis = shape_.size() - 1; axis > 0; --axis) {
    strides_[axis - 1] = strides_[axis] * shape_[axis];
  }
  const std::vector<std::uint8_t> bytes(strides_[0] * shape_[0] * type.bits / 8, fill);
  if (swapsOuterAxes) strides_ = {shape_[2], shape_[0] * shape_[2], 1};
  memory_ = allocate(bytes.size());
  must(kvx_device_upload(device(), memory_.get(), bytes.data(), bytes.size(), nullptr));
  view_ = {memory_.get(), environment.tensors, static_cast<int>(shape_.size()), type};
}

void RawTensor::upload(std::span<const std::int32_t> numbers) const {
  must(kvx_device_upload(device(), memory_.get(), numbers.data(), numbers.size_bytes(), nullptr));
}

DLTensor* RawTensor::get() {
  view_.shape = shape_.data();
  view_.strides = strides_.data();
  return &view_;
}

CheckedEngine::CheckedEngine(Spec spec, const EngineOptions& options, kvx_stream stream)
    : spec_(std::move(spec)), layer_(spec_.layers.front()), options_(options), stream_(stream) {
  spec_.paged = true;
  layer_.values.exactFirst = layer_.keys.exactFirst;
  const std::shared_ptr<kvx_library> library = libraryFor(spec_);
  must(kvx_paged_get_layout(library.get(), 0, &layout_));
  const kvx_paged_options wanted{.struct_size = sizeof wanted,
                                 .max_requests = kSlots + 1,
                                 .max_rows = kMostRows,
                                 .max_draft = static_cast<std::uint32_t>(options.maxDraft),
                                 .blocks = static_cast<std::uint32_t>(options.blocks),
                                 .schedule = options.schedule};
  kvx_paged* paged = nullptr;
  must(kvx_paged_create(library.get(), device(), &wanted, &paged));
  paged_ = {paged, kvx_paged_release};

  const int heads = spec_.model.kvHeads;
  width_ = blocksFor(options.maxLength, blockTokens());
  blocks_ = {kBytes,
             {kSlots * width_, heads, options.units * layout_.unit_bytes},
             options.headsOutermost,
             options.fill};
  if (layout_.tail_tokens > 0) {
    const int ring = static_cast<int>(layout_.tail_tokens) + options.maxDraft;
    const int rows = options.tailRows ? options.tailRows : ring;
    if (options.tailRows) tailWidth_ = blocksFor(std::max(options.maxLength, ring), rows);
    tail_ = {kBytes,
             {kSlots * tailWidth_, heads, rows * layout_.tail_row_bytes},
             options.headsOutermost};
  }
  workspace_ = {kBytes, {static_cast<std::int64_t>(kvx_paged_workspace_bytes(paged))}};
  for (int head = 0; spec_.model.sinks && head < spec_.model.qHeads; ++head) {
    sinks_.push_back(2 + 2 * Cell{.head = head}.noise());
  }
}

Request& CheckedEngine::create() {
  const int slot = static_cast<int>(std::ranges::find(users_, 0) - users_.begin());
  if (slot == kSlots) stop("the engine has no free slot");
  const reference::Tokens empty{.keys = {spec_.model.keyDim}, .values = {spec_.model.outDim()}};
  Request& request = requests_.emplace_back(slot, nextSeed_++, 0, scatteredBlocks(slot, width_),
                                            scatteredBlocks(slot, tailWidth_),
                                            std::vector(spec_.model.kvHeads, empty));
  ++users_[slot];
  slotsUsed_[&request] = {slot};
  return request;
}

Request& CheckedEngine::share(const Request& parent, int blocks) {
  Request& child = create();
  child.length = blocks * blockTokens();
  std::copy_n(parent.table.begin(), blocks, child.table.begin());
  if (tail_ && options_.tailRows) {
    std::copy_n(parent.tailTable.begin(), child.length / options_.tailRows,
                child.tailTable.begin());
  }
  for (const int slot : slotsUsed_[&parent]) {
    ++users_[slot];
    slotsUsed_[&child].push_back(slot);
  }
  inherits_[&child] = &parent;
  return child;
}

void CheckedEngine::rewind(Request& request, int tokens) {
  request.length -= tokens;
  request.seed = nextSeed_++;
  for (reference::Tokens& stream : request.originals) stream.keepOldest(request.length);
}

void CheckedEngine::release(Request& request) {
  for (const int slot : slotsUsed_[&request]) --users_[slot];
  requests_.remove_if([&](const Request& other) { return &other == &request; });
}

std::vector<float> CheckedEngine::makeUp(const Request& request, Role role, int head,
                                         int position) const {
  std::vector<float> row(dimOf(spec_.model, role));
  for (int channel = 0; channel < std::ssize(row); ++channel) {
    row[channel] =
        roundTo(spec_.model.type, ordinary({role, 0, position, head, channel, request.seed}));
  }
  return row;
}

// As under a CUDA graph, there is one request and one row more than the batch has.
CheckedEngine::Tensors CheckedEngine::tensorsFor(const Turns& turns) const {
  const Model& model = spec_.model;
  const auto requests = std::ssize(turns) + 1;
  int rows = 1, longest = 0;
  for (const Turn& turn : turns) {
    rows += turn.tokens;
    longest = std::max(longest, turn.tokens);
  }
  const DLDataType type = dataTypeOf(model.type), f32 = dataTypeOf(Type::F32);
  Tensors tensors{{Tensor(type, {rows, model.qHeads, model.queryDim()}, stream_),
                   Tensor(type, {rows, model.kvHeads, model.keyDim}, stream_),
                   Tensor(type, {rows, model.kvHeads, model.outDim()}, stream_),
                   Tensor(type, {rows, model.qHeads, model.outDim()}, stream_),
                   Tensor(f32, {rows, model.qHeads}, stream_)},
                  {kInt32, {requests + 1}},
                  {kInt32, {requests}},
                  {kInt32, {requests, width_}},
                  {kInt32, {requests, tailWidth_}},
                  rows,
                  longest};
  if (model.sinks)
    tensors.step.sinks.emplace(f32, std::vector{std::int64_t{model.qHeads}}, stream_)
        .upload(sinks_);
  return tensors;
}

// Only the entries that a step may need are true.
void CheckedEngine::uploadTables(const Turns& turns, Tensors& tensors) const {
  std::vector<std::int32_t> table, tailTable;
  const int residual = static_cast<int>(layout_.tail_tokens);
  for (const auto& [member, tokens] : turns) {
    const Request& request = member;
    const int before = request.length - tokens;
    const int oldest =
        layer_.window ? std::min(layer_.oldestSeen(before - 1), before - residual) : 0;
    for (int i = 0; i < width_; ++i) {
      const bool isNeeded = (i + 1) * blockTokens() > oldest && i * blockTokens() < request.length;
      table.push_back(isNeeded ? request.table[i] : i % 2 == 0 ? kStrayEntry : -1);
    }
    for (int i = 0; i < tailWidth_; ++i) {
      const bool isNeeded = !options_.tailRows || (i + 1) * options_.tailRows > before - residual;
      tailTable.push_back(isNeeded ? request.tailTable[i] : kStrayEntry);
    }
  }
  tensors.table.upload(table);
  tensors.tailTable.upload(tailTable);
}

void CheckedEngine::upload(const Turns& turns, Tensors& tensors) {
  const Model& model = spec_.model;
  std::vector<float> q, k, v;
  std::vector<std::int32_t> starts{0}, lengths;
  for (const auto& [member, tokens] : turns) {
    Request& request = member;
    if (const auto heir = inherits_.extract(&request)) {
      for (int head = 0; head < model.kvHeads; ++head) {
        request.originals[head] = tokensFrom(heir.mapped()->originals[head], 0, request.length);
      }
    }
    for (int position = request.length; position < request.length + tokens; ++position) {
      for (int head = 0; head < model.qHeads; ++head) {
        std::ranges::copy(makeUp(request, Role::Query, head, position), std::back_inserter(q));
      }
      for (int head = 0; head < model.kvHeads; ++head) {
        const reference::Tokens token{
            {position},
            {model.keyDim, makeUp(request, Role::Key, head, position)},
            {model.outDim(), makeUp(request, Role::Value, head, position)}};
        std::ranges::copy(token.keys.cells, std::back_inserter(k));
        std::ranges::copy(token.values.cells, std::back_inserter(v));
        request.originals[head].append(token);
      }
    }
    request.length += tokens;
    if (request.length > options_.maxLength) stop("a request is too long for the engine");
    starts.push_back(starts.back() + tokens);
    lengths.push_back(request.length);
  }
  starts.push_back(starts.back());
  lengths.push_back(0);
  must(kvx_device_wait(device(), stream_));
  tensors.queryStart.upload(starts);
  tensors.seqLens.upload(lengths);
  uploadTables(turns, tensors);
  tensors.step.q.upload(q);
  tensors.step.k.upload(k);
  tensors.step.v.upload(v);
  tensors.step.out.upload({});
  tensors.step.lse->upload({});
}

kvx_paged_batch CheckedEngine::batchOf(Tensors& tensors) {
  return {.struct_size = sizeof(kvx_paged_batch),
          .query_start = tensors.queryStart.get(),
          .seq_lens = tensors.seqLens.get(),
          .workspace = workspace_->get(),
          .rows = static_cast<std::uint32_t>(tensors.rows - 1),
          .longest_step = static_cast<std::uint32_t>(tensors.longest)};
}

kvx_paged_pool CheckedEngine::poolOf(Tensors& tensors) {
  return {sizeof(kvx_paged_pool), blocks_->get(), tensors.table.get(),
          tail_ ? tail_->get() : nullptr, tail_ ? tensors.tailTable.get() : nullptr};
}

void CheckedEngine::planAndWrite(Tensors& tensors) {
  const kvx_paged_batch batch = batchOf(tensors);
  const kvx_paged_pool pool = poolOf(tensors);
  const kvx_step step = tensors.step.describe(0);
  must(kvx_paged_plan(handle(), &batch, stream_, &work_));
  must(kvx_paged_write(handle(), &work_, &pool, &step, stream_));
}

void CheckedEngine::launch(Tensors& tensors, const std::function<void()>& afterWrite) {
  planAndWrite(tensors);
  afterWrite();
  const kvx_paged_pool pool = poolOf(tensors);
  const kvx_step step = tensors.step.describe(0);
  must(kvx_paged_attend(handle(), &work_, &pool, &step, stream_));
}

Output CheckedEngine::download(const Turns& turns, const Tensors& tensors) const {
  std::size_t queries = 0;
  for (const Turn& turn : turns)
    queries += static_cast<std::size_t>(turn.tokens) * spec_.model.qHeads;
  return {tensors.step.out.download(queries * spec_.model.outDim()),
          tensors.step.lse->download(queries)};
}

void CheckedEngine::feed(const Turns& turns) {
  Tensors tensors = tensorsFor(turns);
  upload(turns, tensors);
  launch(tensors);
}

void CheckedEngine::write(const Turns& turns) {
  Tensors tensors = tensorsFor(turns);
  upload(turns, tensors);
  planAndWrite(tensors);
}

Output CheckedEngine::step(const Turns& turns) {
  Tensors tensors = tensorsFor(turns);
  upload(turns, tensors);
  std::vector<std::vector<reference::Tokens>> before;
  launch(tensors, [&] {
    for (const auto& [request, tokens] : turns) {
      before.push_back(
          held(request, request.get().length - tokens, static_cast<int>(before.size()), tensors));
    }
  });
  Output output = download(turns, tensors);
  int row = 0;
  for (std::size_t i = 0; i < turns.size(); row += turns[i++].tokens) {
    checkOutput(turns[i], before[i], output, row);
  }
  return output;
}

std::vector<reference::Tokens> CheckedEngine::held(const Request& request, int length, int row,
                                                   Tensors& tensors) {
  const Model& model = spec_.model;
  const int first = layer_.oldestSeen(length - 1);
  const int rows = length - first + 1;
  Tensor keys(dataTypeOf(Type::F32), {model.kvHeads, rows, model.keyDim}, stream_);
  Tensor values(dataTypeOf(Type::F32), {model.kvHeads, rows, model.outDim()}, stream_);
  for (Tensor* tensor : {&keys, &values}) tensor->upload({});
  const kvx_paged_range range{.struct_size = sizeof range,
                              .request = static_cast<std::uint32_t>(row),
                              .length = static_cast<std::uint32_t>(length),
                              .first = static_cast<std::uint32_t>(first),
                              .keys = keys.get(),
                              .values = values.get()};
  const kvx_paged_pool pool = poolOf(tensors);
  must(kvx_paged_read(handle(), &pool, &range, stream_));
  const reference::Tokens all{
      {}, {model.keyDim, keys.download()}, {model.outDim(), values.download()}};

  std::vector<reference::Tokens> heads;
  for (int head = 0; head < model.kvHeads; ++head) {
    const int blank = (head + 1) * rows - 1;
    reference::Tokens& tokens = heads.emplace_back(tokensFrom(all, head * rows, blank));
    std::ranges::generate(tokens.positions, [next = first]() mutable { return next++; });
    std::string wrong =
        findMismatch(layer_, model.type, tokensFrom(request.originals[head], 0, length), tokens,
                     divisionOnDevice());
    if (std::ranges::count(all.values[blank], 0) != model.outDim())
      wrong = "the spare row is not 0";
    if (!wrong.empty()) fail(std::format("read of {} tokens, KV head {}: {}", length, head, wrong));
  }
  return heads;
}

void CheckedEngine::checkOutput(const Turn& turn, std::vector<reference::Tokens> before,
                                const Output& output, int firstRow) const {
  const Model& model = spec_.model;
  const Request& request = turn.request;
  const int start = request.length - turn.tokens;
  float largestKey = 0;
  for (int head = 0; head < model.kvHeads; ++head) {
    before[head].append(tokensFrom(request.originals[head], start, request.length));
    for (const float x : before[head].keys.cells) largestKey = std::max(largestKey, std::abs(x));
  }
  for (int query = 0; query < turn.tokens * model.qHeads; ++query) {
    const int position = start + query / model.qHeads, head = query % model.qHeads;
    const std::vector<float> q = makeUp(request, Role::Query, head, position);
    const auto sink = model.sinks ? std::optional(sinks_[head]) : std::nullopt;
    const reference::AttentionResult want =
        attend(layer_, {q, position, sink}, before[head / model.headRatio()]);
    const std::size_t index = static_cast<std::size_t>(firstRow) * model.qHeads + query;
    const auto got = std::span(output.out).subspan(index * want.out.size(), want.out.size());
    const OutputError error = compareOutput({got, model.type, output.lse[index]}, want, model.type,
                                            logitRounding(layer_, q, largestKey));
    if (error.problem.empty()) continue;
    fail(std::format("step of {} tokens after {}, position {}, query head {}: {}", turn.tokens,
                     start, position, head, error.problem));
  }
}

void CheckedEngine::fail(const std::string& what) const {
  stop(std::format("{}\nschedules {} and {}\n{}", what, work_.schedule,
                   work_.long_schedule ? work_.long_schedule : "no other", describe(spec_)));
}

}  // namespace kvx::conformance
