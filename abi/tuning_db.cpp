#include "abi/tuning_db.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <tuple>

#include "support/json_tree.h"

namespace kvx {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kSameContextRatio = 1.25;

using KernelKey = std::tuple<std::string_view, std::string_view, std::string_view>;

KernelKey kernelOf(const TuningEntry& entry) {
  return {entry.shape, entry.target, kernelOfSchedule(entry.schedule)};
}

auto subjectOf(const TuningEntry& entry) {
  const TuningWorkload& load = entry.workload;
  return std::tuple(kernelOf(entry), std::string_view(entry.device), load.kvHeads, load.tokens,
                    load.batch, load.context);
}

auto keyOf(const TuningEntry& entry) {
  return std::pair(subjectOf(entry), std::string_view(entry.baseline));
}

// Calls `field(name, member, required)` for each field of the stored form, in its order.
template <typename Entry, typename Visitor>
void visitFields(Entry& entry, Visitor field) {
  field("name", entry.name, false);
  field("device", entry.device, true);
  field("target", entry.target, true);
  field("shape", entry.shape, true);
  field("content", entry.content, true);
  field("baseline", entry.baseline, false);
  field("schedule", entry.schedule, true);
  field("batch", entry.workload.batch, true);
  field("context", entry.workload.context, true);
  field("kv_heads", entry.workload.kvHeads, true);
  field("tokens", entry.workload.tokens, false);
  field("step_us", entry.stepUs, false);
  field("default_us", entry.defaultUs, false);
  field("spread", entry.spread, false);
  field("share", entry.share, false);
  field("driver", entry.driver, false);
  field("compiler", entry.compiler, false);
}

bool fits(const nlohmann::json& value, const std::string& /*member*/) { return value.is_string(); }
bool fits(const nlohmann::json& value, double /*member*/) { return value.is_number(); }
bool fits(const nlohmann::json& value, std::uint32_t /*member*/) {
  return value.is_number_unsigned() && value.get<std::uint64_t>() <= UINT32_MAX;
}

std::string textOfKeys(const nlohmann::json& object) { return object.empty() ? "" : object.dump(); }

nlohmann::json keysOf(const std::string& text) {
  return text.empty() ? nlohmann::json::object() : nlohmann::json::parse(text);
}

// The keys in `text` differ from those in `object`, so they are appended without a search, which
// would take quadratic time.
void appendKeys(Json& object, const std::string& text) {
  const nlohmann::json keys = keysOf(text);
  for (const auto& item : keys.items()) {
    object.get_ref<Json::object_t&>().emplace_back(item.key(), item.value());
  }
}

const char* kindOf(const std::string& /*member*/) { return "a string"; }
const char* kindOf(double /*member*/) { return "a number"; }
const char* kindOf(std::uint32_t /*member*/) { return "a whole number from 0 to 4294967295"; }

// The line of an entry's key, or of the entry's start if it has no such key.
std::size_t lineOf(std::string_view text, std::size_t entry, const std::string& quotedKey) {
  bool inList = false;
  std::size_t entries = 0;
  std::size_t found = 0;
  scanJson(text, [&](std::size_t offset, int depth, bool isMember) {
    if (!isMember) return;
    const std::string_view rest = text.substr(offset);
    if (depth == 1) inList = rest.starts_with(R"("entries")");
    if (inList && depth == 2) ++entries;
    if (!inList || entries != entry + 1) return;
    if (depth == 2 || (depth == 3 && rest.starts_with(quotedKey))) found = offset;
  });
  return lineAt(text, found);
}

// `text` is the whole database's.
TuningEntry parseEntry(nlohmann::json& object, std::size_t index, std::string_view text) {
  TuningEntry entry;
  visitFields(entry, [&](const char* name, auto& member, bool required) {
    const auto value = object.find(name);
    const bool absent = value == object.end() || value->is_null();
    if (absent && !required) return;
    if (absent || !fits(*value, member)) {
      const std::string key = std::string("\"") + name + '"';
      throw std::runtime_error("entry " + std::to_string(index) + " has no valid " + key +
                               " at line " + std::to_string(lineOf(text, index, key)) +
                               "; it must be " + kindOf(member));
    }
    value->get_to(member);
  });
  visitFields(entry, [&](const char* name, const auto& /*member*/, bool) { object.erase(name); });
  entry.unknownKeys = textOfKeys(object);
  return entry;
}

void checkRoot(const nlohmann::json& root) {
  const auto version = root.find("version");
  if (version == root.end() || !version->is_number_unsigned()) {
    throw std::runtime_error("no valid \"version\"; it must be a whole number");
  }
  if (*version != kTuningVersion) {
    throw std::runtime_error("version " + version->dump() + ", but this kvx reads version " +
                             std::to_string(kTuningVersion));
  }
  const auto list = root.find("entries");
  if (list == root.end() || !list->is_array()) throw std::runtime_error("no list of \"entries\"");
}

double octaves(double a, double b) {
  return std::abs(std::log2(std::max(a, 1.0) / std::max(b, 1.0)));
}

// Tokens per step decide how many passes a schedule makes, so they weigh most. Thread blocks share
// out pages, not sequences, so next comes the size of the whole cache. Its head streams only decide
// how many partial results are merged.
double distance(const TuningWorkload& a, const TuningWorkload& b) {
  constexpr double kTokensWeight = 4;
  constexpr double kStreamsWeight = 0.5;
  const auto streams = [](const TuningWorkload& load) { return 1.0 * load.batch * load.kvHeads; };
  return kTokensWeight * octaves(a.tokens, b.tokens) +
         octaves(streams(a) * a.context, streams(b) * b.context) +
         kStreamsWeight * octaves(streams(a), streams(b));
}

bool sameWorkload(const TuningWorkload& a, const TuningWorkload& b) {
  return a.batch == b.batch && a.kvHeads == b.kvHeads && a.tokens == b.tokens &&
         octaves(a.context, b.context) <= std::log2(kSameContextRatio);
}

// A CUDA target names an architecture. Vulkan's are shared by every maker's GPUs and by CPUs, which
// the first word of a device's name tells apart.
bool isOfSameFamily(const TuningEntry& entry, std::string_view device) {
  const auto maker = [](std::string_view name) { return name.substr(0, name.find(' ')); };
  return !entry.target.starts_with("vulkan") || maker(entry.device) == maker(device);
}

std::string describe(const TuningEntry& entry) {
  const TuningWorkload& load = entry.workload;
  return "tuned on " + entry.device + " at " + std::to_string(load.batch) + "x" +
         std::to_string(load.context) + " (KV heads " + std::to_string(load.kvHeads) +
         ", tokens a step " + std::to_string(load.tokens) + ")";
}

}  // namespace

std::optional<std::string> TuningDatabase::read(const std::filesystem::path& path) {
  try {
    return add(readJsonText(path, kMaxTuningBytes), path.string());
  } catch (const std::runtime_error& error) {
    return "tuning database " + path.string() + ": " + error.what();
  }
}

std::optional<std::string> TuningDatabase::add(const std::string& text, const std::string& name) {
  TuningDatabase added;
  try {
    JsonTree tree(text);
    nlohmann::json& root = tree.root();
    checkRoot(root);
    for (nlohmann::json& object : root["entries"]) {
      added.entries_.push_back(parseEntry(object, added.entries_.size(), text));
    }
    dismantle(root["entries"]);
    root.erase("version");
    root.erase("entries");
    added.unknownKeys_ = textOfKeys(root);
  } catch (const std::runtime_error& error) {
    return "tuning database " + name + ": " + error.what();
  }
  merge(std::move(added));
  return std::nullopt;
}

void TuningDatabase::merge(TuningDatabase later) {
  // Of entries with one key the last one read stays, so it must come first.
  entries_.insert(entries_.begin(), std::make_move_iterator(later.entries_.rbegin()),
                  std::make_move_iterator(later.entries_.rend()));
  std::ranges::stable_sort(entries_, {}, keyOf);
  entries_.erase(std::ranges::unique(entries_, {}, keyOf).begin(), entries_.end());
  if (unknownKeys_.empty()) {
    unknownKeys_ = std::move(later.unknownKeys_);
    return;
  }
  nlohmann::json keys = keysOf(unknownKeys_);
  keys.update(keysOf(later.unknownKeys_));
  unknownKeys_ = textOfKeys(keys);
}

std::string TuningDatabase::text() const {
  Json list = Json::array();
  for (const TuningEntry& entry : entries_) {
    Json& object = list.emplace_back();
    visitFields(entry, [&](const char* name, const auto& member, bool) { object[name] = member; });
    appendKeys(object, entry.unknownKeys);
  }
  Json root = {{"version", kTuningVersion}};
  appendKeys(root, unknownKeys_);
  root["entries"] = std::move(list);
  std::string text = root.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
  try {
    checkJsonLimits(text);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("the tuning database would have ") + error.what());
  }
  return text;
}

void TuningDatabase::put(TuningEntry entry) {
  const auto place = std::ranges::lower_bound(entries_, keyOf(entry), {}, keyOf);
  if (place != entries_.end() && keyOf(*place) == keyOf(entry)) {
    *place = std::move(entry);
  } else {
    entries_.insert(place, std::move(entry));
  }
}

void TuningDatabase::prune(std::span<const std::string> current) {
  const auto isCurrent = [&](const TuningEntry& entry) {
    return std::ranges::find(current, entry.baseline) != current.end();
  };
  std::vector<TuningEntry> kept;
  for (const TuningEntry& entry : entries_) {
    const auto alike = std::ranges::equal_range(entries_, subjectOf(entry), {}, subjectOf);
    if (isCurrent(entry) || std::ranges::none_of(alike, isCurrent)) kept.push_back(entry);
  }
  entries_ = std::move(kept);
}

TuningChoice TuningDatabase::lookup(const TuningQuery& query) const {
  struct Rank {
    bool inexact;
    bool otherDevice;
    double distance;
    bool changed;
    bool otherBaseline;
    auto operator<=>(const Rank&) const = default;
  };
  const CompiledSchedule usual = query.schedules.empty() ? CompiledSchedule() : query.schedules[0];
  const auto related = std::ranges::equal_range(
      entries_, KernelKey(query.shape, query.target, kernelOfSchedule(usual.schedule)), {},
      kernelOf);

  const TuningEntry* best = nullptr;
  Rank bestRank{};
  TuningChoice choice;
  for (const TuningEntry& entry : related) {
    const auto compiled =
        std::ranges::find(query.schedules, entry.schedule, &CompiledSchedule::schedule);
    if (compiled == query.schedules.end() || !isOfSameFamily(entry, query.device)) continue;
    const bool otherDevice = entry.device != query.device;
    const bool changed = entry.content != compiled->content;
    const Rank rank{otherDevice || changed || !sameWorkload(entry.workload, query.workload),
                    otherDevice, distance(entry.workload, query.workload), changed,
                    entry.baseline != usual.content};
    if (!best || rank < bestRank) {
      best = &entry;
      bestRank = rank;
      choice.schedule = static_cast<std::size_t>(compiled - query.schedules.begin());
      choice.workload = entry.workload;
    }
  }

  if (!best) {
    const bool tuned = std::ranges::any_of(
        related, [&](const TuningEntry& entry) { return isOfSameFamily(entry, query.device); });
    choice.reason = tuned             ? "no tuned schedule is among those available"
                    : related.empty() ? "this kernel has not been tuned for this target"
                                      : "this kernel was tuned only on other makers' devices";
    return choice;
  }
  choice.match = bestRank.inexact || query.isBorrowed ? TuningMatch::Nearest : TuningMatch::Exact;
  choice.reason = describe(*best);
  if (query.isBorrowed) choice.reason += "; a similar shape";
  if (bestRank.otherDevice) choice.reason += "; another device";
  if (!sameWorkload(best->workload, query.workload)) choice.reason += "; another workload";
  if (bestRank.changed && !query.isBorrowed) choice.reason += "; the kernel has changed since";
  return choice;
}

}  // namespace kvx
