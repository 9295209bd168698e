#include "autotune/search/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <format>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr unsigned kVersion = 1;
constexpr uint64_t kMaxBytes = 64 << 20;
// Keeps a line's nesting shallow too.
constexpr size_t kMaxLineBytes = 8 << 10;
constexpr size_t kMaxRejectionBytes = 1 << 10;

template <typename Key, typename Visitor>
void visitKey(Key& key, Visitor field) {
  field("name", key.name);
  field("device", key.device);
  field("driver", key.driver);
  field("target", key.target);
  field("shape", key.shape);
  field("kv_heads", key.kvHeads);
  field("tokens", key.tokens);
  field("batch", key.batch);
  field("context", key.context);
  field("steps", key.steps);
  field("replays", key.replays);
  field("rotate_bytes", key.rotateBytes);
  field("exhaustive", key.exhaustive);
}

template <typename Record, typename Visitor>
void visitTrial(Record& trial, Visitor field) {
  field("schedule", trial.schedule);
  field("content", trial.content);
  field("final", trial.isFinal);
  field("step_us", trial.stepUs);
  field("spread", trial.spread);
  field("read_only_us", trial.readOnlyUs);
  field("seconds", trial.seconds);
}

auto into(Json& line) {
  return [&line](const char* name, const auto& member) { line[name] = member; };
}

auto outOf(const Json& line) {
  return [&line](const char* name, auto& member) { line.at(name).get_to(member); };
}

Json lineFor(const char* event, const SearchKey& key) {
  Json line = {{"version", kVersion}, {"event", event}};
  line["kernel"] = key.kernel;
  visitKey(key, into(line));
  return line;
}

std::string textOf(const Json& line) {
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void enter(const Json& line, SearchLogs& logs) {
  SearchKey key;
  visitKey(key, outOf(line));
  if (const Json kernel = line.value("kernel", Json()); !kernel.is_null())
    kernel.get_to(key.kernel);
  SearchLog& log = logs[key];
  if (line.at("event") == "close") {
    log.closed = true;
    return;
  }
  Trial trial;
  visitTrial(trial, outOf(line));
  if (const Json why = line.value("rejected", Json()); !why.is_null()) {
    trial.rejection = why.get<std::string>();
  }
  if (log.closed) log = {};
  std::erase_if(log.trials, [&](const Trial& earlier) {
    return earlier.schedule == trial.schedule && earlier.isFinal == trial.isFinal;
  });
  log.trials.push_back(std::move(trial));
}

bool isBlankOrUnfinished(std::string_view line) {
  constexpr std::string_view kStart = R"({"version":)";
  if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  line = line.substr(0, line.find_last_not_of(" \t\r") + 1);
  return line.starts_with(kStart) || kStart.starts_with(line);
}

}  // namespace

void readJournal(const fs::path& path, SearchLogs& logs) {
  const auto fail = [&](const std::string& why) {
    throw std::runtime_error(std::format("journal {}: {}", path.string(), why));
  };
  std::error_code error;
  const uint64_t bytes = fs::file_size(path, error);
  if (error) fail(error.message());
  if (bytes > kMaxBytes) fail(std::format("larger than {} MiB; remove it", kMaxBytes >> 20));
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(std::generic_category().message(errno));

  std::string text;
  bool hasRecords = false;
  bool hasOtherText = false;
  for (size_t number = 1; std::getline(file, text); ++number) {
    if (text.size() > kMaxLineBytes) {
      fail(std::format("line {} is longer than {} KiB", number, kMaxLineBytes >> 10));
    }
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.is_object()) {
      hasOtherText |= !isBlankOrUnfinished(text);
      continue;
    }
    hasRecords = true;
    if (line.value("version", Json()) != kVersion) {
      fail(std::format("line {} is not of version {}", number, kVersion));
    }
    try {
      enter(line, logs);
    } catch (const Json::exception&) {
      fail(std::format("line {} lacks a key, or has one of the wrong type", number));
    }
  }
  if (hasOtherText && !hasRecords) fail("none of its lines is a record of kvx-tune's");
}

JournalWriter::JournalWriter(fs::path path)
    : path_(std::move(path)), file_(path_, O_WRONLY | O_CREAT | O_APPEND) {
  if (fs::file_size(path_) != 0) append("");  // ends a line that a killed writer left open
}

void JournalWriter::add(const SearchKey& key, const Trial& trial) {
  Json line = lineFor("trial", key);
  visitTrial(trial, into(line));
  if (trial.rejection) line["rejected"] = trial.rejection->substr(0, kMaxRejectionBytes);
  append(textOf(line));
}

void JournalWriter::close(const SearchKey& key) { append(textOf(lineFor("close", key))); }

// One write, so that the lines of several writers never mix.
void JournalWriter::append(const std::string& line) {
  const std::string text = line + '\n';
  const ssize_t written = write(file_.number(), text.data(), text.size());
  if (std::cmp_equal(written, text.size())) return;
  const int cause = written < 0 ? errno : ENOSPC;
  throw std::system_error(cause, std::generic_category(), "cannot write " + path_.string());
}

}  // namespace kvx::autotune
