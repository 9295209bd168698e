#include "tests/conformance/checked_cache.h"

#include <algorithm>
#include <format>
#include <numeric>

namespace kvx::conformance {
namespace {

int rowsOf(const Batch& batch) {
  int rows = 0;
  for (const Entry& entry : batch) rows += entry.tokens;
  return rows;
}

void extend(std::vector<float>& to, const std::vector<float>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

Sequence& CheckedCache::create(Data data) {
  Sequence sequence{.data = std::move(data), .seed = nextSeed_++};
  std::vector<reference::Heads> heads;
  for (const Model& model : models_) {
    const reference::Tokens empty{.keys = {model.keyDim}, .values = {model.outDim()}};
    sequence.originals.emplace_back(model.kvHeads, empty);
    heads.push_back({model.kvHeads, model.headRatio(), model.keyDim, model.outDim()});
  }
  if (policy_) {
    sequence.evictor.emplace(
        *policy_, reference::CacheShape{layers_, heads, firstLayer_, modelLayers_, model().type,
                                        divisionOnDevice(), maxDrop_});
  }
  must(kvx_sequence_create(handle(), &sequence.handle));
  return sequences_.emplace_back(std::move(sequence));
}

Sequence& CheckedCache::fork(Sequence& parent) {
  Sequence child = parent;
  must(kvx_sequence_fork(parent.handle, stream_, &child.handle));
  child.seed = nextSeed_++;
  child.held.reset();
  return sequences_.emplace_back(std::move(child));
}

void CheckedCache::drop(Sequence& sequence, int tokens) { must(tryDrop(sequence, tokens)); }

kvx_status CheckedCache::tryDrop(Sequence& sequence, int tokens) {
  sequence.held.reset();
  if (const kvx_status status = kvx_sequence_drop(sequence.handle, tokens, stream_)) return status;
  if (sequence.evictor) sequence.evictor->drop(tokens);
  sequence.length -= tokens;
  sequence.seed = nextSeed_++;
  for (auto& layer : sequence.originals) {
    for (reference::Tokens& stream : layer) stream.keepOldest(sequence.length);
  }
  return KVX_OK;
}

void CheckedCache::setBudget(Sequence& sequence, const Budget& budget) {
  const kvx_budget request{.struct_size = sizeof request,
                           .heavy_ratio = budget.heavyTokens == 0 ? 0 : budget.heavyRatio,
                           .recent_ratio = budget.recentTokens == 0 ? 0 : budget.recentRatio,
                           .heavy_tokens = budget.heavyTokens,
                           .recent_tokens = budget.recentTokens,
                           .pin_first = static_cast<std::uint32_t>(budget.pinFirst),
                           .slack = static_cast<std::uint32_t>(budget.slack),
                           .min_length = static_cast<std::uint32_t>(budget.minLength),
                           .threshold = budget.threshold};
  must(kvx_sequence_set_budget(sequence.handle, &request));
  if (sequence.evictor) sequence.evictor->setBudget(budget);
}

void CheckedCache::setPromptLength(Sequence& sequence, int tokens) {
  must(kvx_sequence_set_prompt_length(sequence.handle, tokens));
  if (sequence.evictor) sequence.evictor->setPromptLength(tokens);
}

void CheckedCache::release(Sequence& sequence) {
  kvx_sequence_release(sequence.handle);
  sequences_.remove_if([&](const Sequence& other) { return &other == &sequence; });
}

void CheckedCache::rewind(Sequence& sequence, int tokens) {
  const Contents before = read(sequence);
  must(kvx_sequence_rewind(sequence.handle, tokens, stream_));
  sequence.length -= tokens;
  sequence.greatestLength = std::min(sequence.greatestLength, sequence.length + maxDrop_);
  sequence.seed = nextSeed_++;
  sequence.isRewound = true;
  sequence.evictor.reset();
  sequence.held.reset();
  checkRewind(sequence, before);
}

std::vector<std::byte> CheckedCache::exportOf(const Sequence& sequence) const {
  std::size_t bytes = 0;
  must(kvx_sequence_export(sequence.handle, nullptr, 0, stream_, &bytes));
  std::vector<std::byte> data(bytes);
  must(kvx_sequence_export(sequence.handle, data.data(), data.size(), stream_, &bytes));
  if (bytes != data.size()) fail("an export changed its size");
  return data;
}

Sequence& CheckedCache::import(std::span<const std::byte> data, const Sequence& like) {
  Sequence sequence = like;
  must(kvx_sequence_import(handle(), data.data(), data.size(), stream_, &sequence.handle));
  sequence.held.reset();
  return sequences_.emplace_back(std::move(sequence));
}

void CheckedCache::moveThroughHost(Sequence& sequence) {
  const Contents before = read(sequence);
  const std::vector<std::byte> data = exportOf(sequence);
  kvx_sequence_release(sequence.handle);
  must(kvx_sequence_import(handle(), data.data(), data.size(), stream_, &sequence.handle));
  sequence.held.reset();
  if (read(sequence) != before) fail("an imported sequence reads otherwise than it did");
  if (exportOf(sequence) != data) fail("an imported sequence exports other bytes");
}

void CheckedCache::replaceHints(Sequence& sequence) {
  if (sequence.length == 0) return;
  Sequence other{.seed = nextSeed_++};
  for (int layer = 0; layer < layerCount(); ++layer) {
    const int heads = models_[layer].kvHeads;
    Tensor hints(dataTypeOf(Type::F32), {sequence.length, heads}, stream_);
    hints.upload(makeUpHintRows(other, layer, true, 0, sequence.length));
    must(kvx_sequence_set_hints(sequence.handle, numberOf(layer), hints.get(), stream_));
    must(kvx_device_wait(device(), stream_));
    for (int head = 0; sequence.evictor && head < heads; ++head) {
      sequence.evictor->setHints(layer, head, makeUpHints(other, layer, head, 0, sequence.length));
    }
  }
  sequence.held.reset();
}

void CheckedCache::evict(Sequence& sequence) {
  read(sequence);
  must(kvx_sequence_evict(sequence.handle, stream_));
  sequence.held.reset();
  if (!sequence.evictor || sequence.length == 0) return;
  if (const auto wrong = sequence.evictor->followEviction(readUnchecked(sequence));
      !wrong.empty()) {
    fail(std::format("eviction at once after {} tokens, {}", sequence.length, wrong));
  }
}

kvx_status CheckedCache::plan(const Batch& batch, int steps, Action action) {
  std::vector<kvx_sequence*> handles;
  std::vector<std::uint32_t> tokens;
  for (const Entry& entry : batch) {
    handles.push_back(entry.sequence.get().handle);
    tokens.push_back(entry.tokens);
  }
  const kvx_plan request{.struct_size = sizeof request,
                         .count = batch.size(),
                         .sequences = handles.data(),
                         .tokens = tokens.data(),
                         .steps = static_cast<std::uint32_t>(steps),
                         .append_only = action == Action::Append};
  if (const kvx_status status = kvx_cache_plan(handle(), &request, stream_)) return status;
  for (const Entry& entry : batch) {
    auto& evictor = entry.sequence.get().evictor;
    if (evictor && entry.tokens > 0) evictor->plan(entry.tokens, std::max(steps, 1));
  }
  return KVX_OK;
}

std::vector<StepTensors> CheckedCache::tensorsFor(const Batch& batch, const Form& form) {
  const int rows = rowsOf(batch) + form.spareRows;
  const DLDataType type = dataTypeOf(model().type), f32 = dataTypeOf(Type::F32);
  const auto input = [&](int heads, int dim, bool aligned) {
    Placement placement = form.placement;
    if (aligned) placement.gap *= std::gcd(dim, 8);
    return Tensor(type, {rows, heads, dim}, stream_, placement);
  };
  std::vector<StepTensors> layers;
  for (int layer = 0; layer < layerCount(); ++layer) {
    const Model& model = models_[layer];
    StepTensors& tensors = layers.emplace_back(
        input(model.qHeads, model.queryDim(), appendNeedsQueries()),
        input(model.kvHeads, model.keyDim, true), input(model.kvHeads, model.outDim(), true),
        Tensor(form.outIsF32 ? f32 : type, {rows, model.qHeads, model.outDim()}, stream_,
               form.placement));
    if (form.withLse) tensors.lse = Tensor(f32, {rows, model.qHeads}, stream_, form.placement);
    if (form.withHints && policy_ && policy_->reads.contains(reference::Signal::Hint)) {
      tensors.hints = form.hintsByHead ? Tensor(f32, {rows, model.kvHeads}, stream_, form.placement)
                                       : Tensor(f32, {rows}, stream_);
    }
    if (model.sinks) {
      tensors.sinks = Tensor(f32, {model.qHeads}, stream_);
      tensors.sinks->upload(sinks_[layer]);
    }
  }
  return layers;
}

void CheckedCache::feed(const Batch& batch, std::vector<StepTensors>& tensors, Action action) {
  const bool hasQueries = action == Action::Step || appendNeedsQueries();
  struct Rows {
    std::vector<float> q, k, v, hints;
  };
  std::vector<Rows> rows(layers_.size());
  for (const auto& [member, tokens] : batch) {
    Sequence& sequence = member;
    for (int layer = 0; layer < layerCount(); ++layer) {
      const Model& model = models_[layer];
      auto& [q, k, v, hints] = rows[layer];
      extend(hints, makeUpHintRows(sequence, layer, tensors[layer].hasHintsByHead(),
                                   sequence.length, tokens));
      for (int position = sequence.length; position < sequence.length + tokens; ++position) {
        for (int head = 0; hasQueries && head < model.qHeads; ++head) {
          extend(q, makeUp(sequence, Role::Query, layer, head, position));
        }
        for (int head = 0; head < model.kvHeads; ++head) {
          const reference::Tokens token{
              {position},
              {model.keyDim, makeUp(sequence, Role::Key, layer, head, position)},
              {model.outDim(), makeUp(sequence, Role::Value, layer, head, position)}};
          extend(k, token.keys.cells);
          extend(v, token.values.cells);
          sequence.originals[layer][head].append(token);
        }
      }
    }
    sequence.length += tokens;
    sequence.greatestLength = std::max(sequence.greatestLength, sequence.length);
    sequence.held.reset();
  }
  for (int layer = 0; layer < layerCount(); ++layer) {
    StepTensors& to = tensors[layer];
    to.k.upload(rows[layer].k);
    to.v.upload(rows[layer].v);
    if (to.hints) to.hints->upload(rows[layer].hints);
    if (hasQueries) to.q.upload(rows[layer].q);
    if (action == Action::Append) continue;
    to.out.upload({});
    if (to.lse) to.lse->upload({});
  }
}

void CheckedCache::launch(std::vector<StepTensors>& tensors, Action action) {
  for (int layer = 0; layer < layerCount(); ++layer) {
    kvx_step step = tensors[layer].describe(numberOf(layer));
    if (action == Action::Step) {
      must(kvx_cache_step(handle(), &step, stream_));
    } else {
      step.out = step.lse = nullptr;
      if (!appendNeedsQueries()) step.q = step.sinks = nullptr;
      must(kvx_cache_append(handle(), &step, stream_));
    }
  }
}

Output CheckedCache::download(const Batch& batch, const std::vector<StepTensors>& tensors) const {
  Output output;
  for (int layer = 0; layer < layerCount(); ++layer) {
    const StepTensors& from = tensors[layer];
    const std::size_t queries = static_cast<std::size_t>(rowsOf(batch)) * models_[layer].qHeads;
    extend(output.out, from.out.download(queries * models_[layer].outDim()));
    if (from.lse) extend(output.lse, from.lse->download(queries));
  }
  return output;
}

Output CheckedCache::attend(const Batch& batch, std::vector<StepTensors>& tensors) {
  for (int layer = 0; layer < layerCount(); ++layer) {
    const kvx_step step = tensors[layer].describe(numberOf(layer));
    must(kvx_cache_attend(handle(), &step, stream_));
  }
  Output output = download(batch, tensors);
  for (StepTensors& layer : tensors) {
    layer.out.upload({});
    if (layer.lse) layer.lse->upload({});
  }
  return output;
}

Output CheckedCache::check(const Batch& batch, std::vector<StepTensors>& tensors,
                           const std::function<void()>& run) {
  const std::vector<Contents> before = readEach(batch);
  feed(batch, tensors);
  run();
  Output output = download(batch, tensors);
  const Type outType = tensors.front().out.get()->dtype.bits == 32 ? Type::F32 : model().type;
  std::span<const float> out = output.out, lse = output.lse;
  for (int layer = 0; layer < layerCount(); ++layer) {
    for (std::size_t i = 0; i < batch.size(); ++i) {
      checkOutput(batch[i], layer, before[i][layer], out, lse, outType);
      const std::size_t queries = static_cast<std::size_t>(batch[i].tokens) * models_[layer].qHeads;
      out = out.subspan(queries * models_[layer].outDim());
      if (!lse.empty()) lse = lse.subspan(queries);
    }
  }
  if (policy_) followPolicy(batch, before, tensors);
  return output;
}

Output CheckedCache::step(const Batch& batch, const Form& form) {
  std::vector<StepTensors> tensors = tensorsFor(batch, form);
  std::optional<Output> attended;
  Output output = check(batch, tensors, [&] {
    must(plan(batch));
    if (form.attendsFirst) attended = attend(batch, tensors);
    launch(tensors);
  });
  if (attended && *attended != output) fail("attending alone gave other bits than the step");
  return output;
}

void CheckedCache::append(const Batch& batch, const Form& form) {
  std::vector<StepTensors> tensors = tensorsFor(batch, form);
  const std::vector<Contents> before = readEach(policy_ ? batch : Batch{});
  feed(batch, tensors, Action::Append);
  must(plan(batch, 1, Action::Append));
  launch(tensors, Action::Append);
  if (policy_) followPolicy(batch, before, tensors);
}

// All the steps' rows are uploaded at once, so that nothing waits between the steps.
void CheckedCache::stepUnchecked(const Batch& batch, int steps) {
  Batch all;
  for (int step = 0; step < steps; ++step) all.insert(all.end(), batch.begin(), batch.end());
  std::vector<StepTensors> tensors = tensorsFor(all, {.withLse = false, .withHints = false});
  feed(all, tensors);
  must(plan(batch, steps));
  const int rows = rowsOf(batch);
  for (int step = 0; step < steps; ++step) {
    for (StepTensors& layer : tensors) {
      for (Tensor* tensor : {&layer.q, &layer.k, &layer.v, &layer.out}) {
        tensor->showRows(step * rows, rows);
      }
    }
    launch(tensors);
  }
}

}  // namespace kvx::conformance
