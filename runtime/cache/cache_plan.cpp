// Planning: reserving memory for the steps to come, and telling the device about them.
#include <algorithm>

#include "runtime/cache/cache.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint64_t kMaxRows = INT32_MAX;

PageTable::Writes writesOf(const ClassLayout& layout, SequenceWork work, std::uint32_t steps) {
  return {layout.writtenPages(work.length, work.length + work.tokens * steps),
          layout.deadPages(work.length + work.tokens)};
}

void checkSequences(const kvx_plan& request, const Cache* cache) {
  require(request.count == 0 || (request.sequences && request.tokens),
          "plan: sequences and tokens must not be NULL");
  std::vector<std::pair<const Sequence*, std::size_t>> sorted;
  for (std::size_t i = 0; i < request.count; ++i) {
    const Sequence* sequence = request.sequences[i];
    require(sequence != nullptr, "plan: sequence ", i, " is NULL");
    require(sequence->cache == cache, "plan: sequence ", i, " belongs to another cache");
    sorted.emplace_back(sequence, i);
  }
  std::ranges::sort(sorted);
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    require(sorted[i - 1].first != sorted[i].first, "plan: a sequence is listed twice, at ",
            sorted[i - 1].second, " and ", sorted[i].second);
  }
}

}  // namespace

std::uint32_t Cache::stepsDone() const {
  return captured_ ? plan_.steps : std::ranges::min(layers_, {}, &Layer::stepsTaken).stepsTaken;
}

std::uint32_t Cache::lengthAfter(const Sequence& sequence, std::uint32_t steps) const {
  if (!sequence.member) return sequence.length;
  const auto [length, tokens] = plan_.work[*sequence.member];
  return length + tokens * steps;
}

void Cache::requireNoStepsLeft(const Sequence& sequence, const char* call) const {
  if (sequence.member && stepsDone() < plan_.steps) {
    fail(KVX_INVALID_STATE, "cannot ", call, " a sequence that has taken ", stepsDone(), " of its ",
         plan_.steps, " planned steps; finish them in every layer, or cancel them with a new plan");
  }
}

void Cache::endPlan() noexcept {
  const std::uint32_t steps = stepsDone();
  for (Member& member : plan_.members) {
    Sequence* sequence = std::exchange(member.sequence, nullptr);
    if (!sequence) continue;
    if (policy_) sequence->retention.advance(plan_.work[*sequence->member].tokens, steps);
    sequence->length = lengthAfter(*sequence, steps);
    sequence->greatestLength = std::max(sequence->greatestLength, sequence->length);
    sequence->member.reset();
  }
  plan_.ended = true;
}

void Cache::collectAllRetired() noexcept {
  const std::uint32_t steps = stepsDone();
  for (auto& [key, sequence] : sequences_) {
    collectReturned(*sequence);
    for (Streams& streams : sequence->streams)
      streams.collectRetired(lengthAfter(*sequence, steps));
  }
}

void Cache::withRoom(kvx_stream stream, const std::function<void(bool)>& attempt) {
  for (const bool deviceIsIdle : {false, true}) {
    const std::uint64_t mark = heap_.mark();
    try {
      attempt(deviceIsIdle);
      return;
    } catch (const Error& error) {
      // After a device error, edits that name the new slabs may have been launched.
      if (error.status() != KVX_DEVICE_ERROR) heap_.trim(mark);
      if (deviceIsIdle || error.status() != KVX_OUT_OF_MEMORY) throw;
    } catch (const std::bad_alloc&) {
      heap_.trim(mark);
      throw;
    }
    forgetReleased(stream);
    driver().wait(stream);
    collectAllRetired();
  }
}

Cache::Plan Cache::checkPlan(const kvx_plan& request) const {
  checkSequences(request, this);
  const auto [fewest, most] = std::ranges::minmax_element(layers_, {}, &Layer::stepsTaken);
  if (!captured_ && fewest->stepsTaken != most->stepsTaken &&
      std::ranges::any_of(plan_.members, &Member::sequence)) {
    fail(KVX_INVALID_STATE, "plan: layer ", firstLayer_ + (fewest - layers_.begin()), " has taken ",
         fewest->stepsTaken, " steps of the previous plan, but layer ",
         firstLayer_ + (most - layers_.begin()), " has taken ", most->stepsTaken,
         "; step the layers that are behind, or release that plan's sequences");
  }

  Plan next{.steps = std::max(request.steps, 1U), .appendOnly = request.append_only != 0};
  const std::uint32_t done = stepsDone();
  for (std::size_t i = 0; i < request.count; ++i) {
    const SequenceWork work{lengthAfter(*request.sequences[i], done), request.tokens[i]};
    if (work.tokens == 0) continue;
    const std::uint64_t length = work.length + std::uint64_t{work.tokens} * next.steps;
    require(length <= kMaxLength, "plan: sequence ", i, " would have ", length,
            " tokens; the limit is ", kMaxLength);
    require(next.rows + work.tokens <= kMaxRows, "plan: more than ", kMaxRows, " tokens in a step");
    next.members.push_back({request.sequences[i], next.rows});
    if (policy_) {
      next.members.back().retention =
          beginRetention(*request.sequences[i], i, work.tokens, next.steps);
    }
    next.work.push_back(work);
    next.rows += work.tokens;
  }
  return next;
}

LayerClass::Work Cache::prepareWork(const Plan& plan, std::size_t layerClass,
                                    ScheduleChoices choice, std::span<const Update> updates,
                                    Edits& edits) const {
  std::vector<SequenceWork> work = policy_ ? plan.expected[layerClass] : plan.work;
  std::vector<SequenceWork> stored = policy_ ? plan.stored[layerClass] : plan.work;
  for (std::size_t i = 0; i < work.size(); ++i) {
    if (!plan.members[i].sequence) work[i].tokens = stored[i].tokens = 0;
  }
  const auto bind = [&](std::uint32_t i, kvx_abi_item& item) {
    const Sequence& sequence = *plan.members[i].sequence;
    if (policy_) {
      sequence.ledgers->bind(layerClass, item, updates[i].ledgers);
    } else {
      sequence.streams[layerClass].bind(item, updates[i].streams[layerClass]);
    }
    item.first_row = plan.members[i].firstRow;
    item.tokens = plan.work[i].tokens;
    item.planned_length = plan.work[i].length + item.tokens * plan.steps;
  };
  // A policy's estimates are already those of the middle step.
  return classes_[layerClass].prepare(std::move(choice), work, stored, policy_ ? 1 : plan.steps,
                                      plan.appendOnly, bind, edits);
}

// A released sequence's memory stays as it is until a plan replaces the work lists, so the steps
// that are left can run. Whatever else reuses or frees memory must first rewrite the lists.
void Cache::forgetReleased(kvx_stream stream) {
  if (!plan_.listsReleased || plan_.ended || (!captured_ && stepsDone() == plan_.steps)) return;
  Edits edits(staging_);
  std::vector<Update> unchanged(plan_.members.size());
  for (Update& update : unchanged) update.streams.resize(classes_.size());
  std::vector<LayerClass::Work> work;
  work.reserve(classes_.size());
  for (std::size_t c = 0; c < classes_.size(); ++c) {
    work.push_back(prepareWork(plan_, c, classes_[c].choice(), unchanged, edits));
  }
  edits.submit(stream);
  for (std::size_t c = 0; c < classes_.size(); ++c) classes_[c].replaceLists(std::move(work[c]));
  plan_.listsReleased = false;
}

Cache::Update Cache::prepareMember(const Plan& plan, std::size_t member, Edits& edits) const {
  const Sequence& sequence = *plan.members[member].sequence;
  const SequenceWork work = plan.work[member];
  Update update{.retention = plan.members[member].retention};
  Ledgers::Records records;
  for (std::size_t c = 0; c < classes_.size(); ++c) {
    const Streams& streams = sequence.streams[c];
    update.streams.push_back(
        streams.prepare(writesOf(classes_[c].layout(), work, plan.steps), edits));
    if (policy_ && !streams.started()) records.push_back(streams.records(update.streams.back()));
  }
  if (policy_) {
    update.ledgers = sequence.ledgers->prepare(
        {plan.members[member].retention, work.tokens, plan.steps}, records, planNumber_, edits);
  }
  return update;
}

void Cache::startPlan(Plan& next, bool deviceIsIdle, kvx_stream stream) {
  Demand demand;
  for (std::size_t i = 0; i < next.members.size(); ++i) {
    Sequence& sequence = *next.members[i].sequence;
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      Streams& streams = sequence.streams[c];
      streams.collectRetired(next.work[i].length);
      streams.countDemand(writesOf(classes_[c].layout(), next.work[i], next.steps), demand);
    }
    if (!policy_) continue;
    collectReturned(sequence);
    sequence.ledgers->countDemand({next.members[i].retention, next.work[i].tokens, next.steps},
                                  demand);
  }
  heap_.reserve(demand, deviceIsIdle);

  Edits edits(staging_);
  if (policy_) {
    estimateWork(next);
    edits.write(planReached_.address(), std::span(&++planNumber_, 1));
  }
  std::vector<Update> updates(next.members.size());
  for (std::size_t i = 0; i < updates.size(); ++i) updates[i] = prepareMember(next, i, edits);
  std::vector<LayerClass::Work> work;
  work.reserve(classes_.size());
  for (std::size_t c = 0; c < classes_.size(); ++c) {
    ScheduleChoices choice = classes_[c].choose(policy_ ? next.expected[c] : next.work, captured_);
    work.push_back(prepareWork(next, c, std::move(choice), updates, edits));
  }
  std::vector<Sequence*> previous(plan_.members.size());
  std::ranges::transform(plan_.members, previous.begin(), &Member::sequence);
  edits.submit(stream);

  // Nothing fails from here on.
  for (std::size_t i = 0; i < updates.size(); ++i) {
    Sequence& sequence = *next.members[i].sequence;
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      sequence.streams[c].apply(std::move(updates[i].streams[c]));
    }
    if (policy_) sequence.ledgers->apply(std::move(updates[i].ledgers));
  }
  for (std::size_t c = 0; c < classes_.size(); ++c) classes_[c].apply(std::move(work[c]));
  endPlan();
  plan_ = std::move(next);
  for (Layer& layer : layers_) layer.stepsTaken = 0;
  for (std::size_t i = 0; i < plan_.members.size(); ++i) {
    Sequence& sequence = *plan_.members[i].sequence;
    sequence.member = i;
    sequence.retention = std::move(updates[i].retention);
    sequence.length = lengthAfter(sequence, plan_.steps);
  }
  // Cancelled steps give their pages back.
  for (Sequence* sequence : previous) {
    if (!sequence) continue;
    for (Streams& streams : sequence->streams) streams.releaseBeyond(sequence->length);
  }
}

void Cache::plan(const kvx_plan& request, kvx_stream stream) {
  refuseCapture(stream, "plan");
  Plan next = checkPlan(request);
  reportFaults();
  noteSteps();
  withRoom(stream, [&](bool deviceIsIdle) { startPlan(next, deviceIsIdle, stream); });
}

}  // namespace kvx::runtime
