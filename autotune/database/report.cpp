#include "autotune/database/report.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "support/terminal.h"

namespace kvx::autotune {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kvx tuning report</title>
<style>
:root { color-scheme: light dark; --line: #8884; --good: #2f7fd1; --bad: #d9482f; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin-top: 2.5rem; overflow-wrap: anywhere; }
h3 { font-size: 1rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; table-layout: fixed; width: 100%; min-width: 61rem; }
td { overflow-wrap: anywhere; }
.workload { width: 6.5rem; }
.schedule { width: 23rem; }
.share { width: 10rem; }
th.number { white-space: normal; }
th { vertical-align: bottom; }
th, td { border-bottom: 1px solid var(--line); padding: .3rem .6rem; text-align: left; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.bar { background: var(--line); height: .7rem; }
.bar div { background: var(--good); height: 100%; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem; }
figure { margin: 0; }
svg text { fill: currentColor; font-size: 11px; }
.axis { fill: none; stroke: #888; }
.best { fill: none; stroke: var(--good); stroke-width: 1.5; }
circle { fill: currentColor; }
.trial { color: #888; }
.final { color: var(--good); }
.rejected { color: var(--bad); }
</style>
<h1>kvx tuning report</h1>
<p>The <b>share</b> is the time of a kernel that only reads the cache, over the step's: 100% is the
bandwidth limit. For an append or a score kernel, the time is that of storing the prompts, and the share
is against reading their 16-bit keys and values.
<p>A search is drawn as time against the seconds into its run:
<span class=trial>&#9679;</span>&nbsp;a quick trial,
<span class=final>&#9472;</span>&nbsp;the best so far,
<span class=final>&#9679;</span>&nbsp;a finalist,
<span class=rejected>&#9679;</span>&nbsp;a rejected candidate. Point at a dot for its schedule.
)";

std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : text) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    html += special ? std::format("&#{};", int{c}) : std::string(1, c);
  }
  return html;
}

std::string table(std::string_view header, const std::string& rows) {
  return std::format("<div class=table><table>\n<tr>{}\n{}</table></div>\n", header, rows);
}

std::string resultRow(const TuningEntry& entry) {
  const bool compared = entry.defaultUs > 0 && entry.stepUs > 0;
  return std::format(
      "<tr><td>{}<td><code>{}</code><td class=number>{:.1f}<td class=number>{:.1f}"
      "<td class=number>{:.1f}%<td><div class=bar><div style='width:{:.1f}%'></div></div>"
      "<td class=number>{}\n",
      labelOf(entry.workload), escaped(entry.schedule), entry.stepUs, entry.share * entry.stepUs,
      100 * entry.share, std::clamp(100 * entry.share, 0.0, 100.0),
      compared ? std::format("{:.2f}&times;", entry.defaultUs / entry.stepUs) : "not timed");
}

// Step times, on a logarithmic scale, against the seconds into the run.
class Chart {
 public:
  explicit Chart(const std::vector<Trial>& trials) : trials_(trials) {
    for (const Trial& trial : trials) {
      start_ = std::min(start_, trial.seconds);
      end_ = std::max(end_, trial.seconds);
      if (!isTimed(trial)) continue;
      least_ = least_ == 0 ? trial.stepUs : std::min(least_, trial.stepUs);
      most_ = std::max(most_, trial.stepUs);
    }
    most_ = std::max(most_, least_ * kLeastRange);
    end_ = std::max(end_, start_ + kLeastSeconds);
  }

  [[nodiscard]] std::string svg() const {
    std::string marks;
    std::string line;
    double best = most_;
    for (const Trial& trial : trials_) {
      marks += mark(trial);
      if (!isTimed(trial) || trial.isFinal) continue;
      best = std::min(best, trial.stepUs);
      line += line.empty() ? std::format("M{:.1f} {:.1f}", x(trial), y(best))
                           : std::format("H{:.1f}V{:.1f}", x(trial), y(best));
    }
    if (!line.empty()) line += std::format("H{}", kRight);
    if (std::ranges::any_of(trials_, [](const Trial& trial) { return !isTimed(trial); })) {
      marks += label("rejected", kRejectedRow);
    }
    return std::format(
        "<svg viewBox='0 0 340 170' role=img aria-label='The course of the search'>"
        "<path class=axis d='M{0} 4V150H{1}'/><path class=best d='{2}'/>{3}"
        "<text x={0} y=164>{6:.1f} s</text><text x={1} y=164 text-anchor=end>{4:.1f} "
        "s</text>{5}</svg>",
        kLeft, kRight, line, marks, end_, least_ > 0 ? tick(least_) + tick(most_) : "", start_);
  }

 private:
  static constexpr double kLeft = 76, kInset = 8, kRight = 332, kTop = 26, kBottom = 140,
                          kRejectedRow = 9;
  static constexpr double kLeastRange = 1.05, kLeastSeconds = 0.1;

  static bool isTimed(const Trial& trial) { return !trial.rejection && trial.stepUs > 0; }

  [[nodiscard]] double x(const Trial& trial) const {
    return std::lerp(kLeft + kInset, kRight, (trial.seconds - start_) / (end_ - start_));
  }
  [[nodiscard]] double y(double microseconds) const {
    return kBottom - (kBottom - kTop) * std::log(microseconds / least_) / std::log(most_ / least_);
  }

  static std::string label(const std::string& text, double height) {
    return std::format("<text x={} y={:.1f} text-anchor=end>{}</text>", kLeft - 4, height + 4,
                       text);
  }
  [[nodiscard]] std::string tick(double microseconds) const {
    return label(std::format("{:.1f} &micro;s", microseconds), y(microseconds));
  }

  [[nodiscard]] std::string mark(const Trial& trial) const {
    const bool timed = isTimed(trial);
    const char* passed = trial.isFinal ? "final" : "trial";
    return std::format("<circle class={} cx={:.1f} cy={:.1f} r=3.5><title>{}: {}</title></circle>",
                       timed ? passed : "rejected", x(trial),
                       timed ? y(trial.stepUs) : kRejectedRow, escaped(trial.schedule),
                       escaped(trial.rejection.value_or(std::format("{:.1f} us", trial.stepUs))));
  }

  const std::vector<Trial>& trials_;
  double start_ = HUGE_VAL, end_ = 0, least_ = 0, most_ = 0;
};

struct Section {
  explicit Section(const TuningEntry& entry)
      : heading(headingOf(entry)),
        order(entry.name, entry.device, entry.target, entry.workload.kvHeads, entry.shape,
              kernelOfSchedule(entry.schedule) != "step", heading) {}

  std::string heading, results, charts;
  // A layer's kernels stand together, the step first.
  std::tuple<std::string, std::string, std::string, uint32_t, std::string, bool, std::string> order;
  // The workloads of each schedule and reason.
  std::map<std::pair<std::string, std::string>, std::string> rejections;

  [[nodiscard]] std::string html() const {
    std::string text = std::format("<h2>{}</h2>\n", escaped(heading));
    if (!results.empty()) {
      text += table(
          "<th class=workload>Workload<th class=schedule>Schedule<th class=number>Time, &micro;s"
          "<th class=number>Read only, &micro;s<th colspan=2 class=share>Share of the bandwidth "
          "limit"
          "<th class=number>Gain over default",
          results);
    }
    if (charts.empty()) return text;
    text += std::format("<h3>Searches</h3>\n<div class=charts>\n{}</div>\n", charts);
    if (rejections.empty()) return text + "<p>No candidate was rejected.\n";
    std::string rows;
    for (const auto& [rejection, workloads] : rejections) {
      rows += std::format("<tr><td>{}<td><code>{}</code><td>{}\n", workloads,
                          escaped(rejection.first), escaped(rejection.second));
    }
    return text + "<h3>Rejected candidates</h3>\n" +
           table("<th class=workload>Workload<th class=schedule>Schedule<th>Why", rows);
  }
};

// Libraries of several names can share kernels, so the name tells no sections apart.
std::string sectionOf(TuningEntry entry) {
  entry.name.clear();
  return headingOf(entry);
}

}  // namespace

std::string headingOf(const TuningEntry& entry) {
  const std::string kernel(kernelOfSchedule(entry.schedule));
  return std::format("{}{}{}shape {}, {}, on {} ({})", entry.name, entry.name.empty() ? "" : ", ",
                     kernel == "step" ? "" : kernel + " kernel, ", entry.shape,
                     counted(entry.workload.kvHeads, "KV head"), entry.device, entry.target);
}

std::string labelOf(const TuningWorkload& workload) {
  const std::string size = std::format("{}x{}", workload.batch, workload.context);
  return workload.tokens == 1 ? size : std::format("{}, {} tokens", size, workload.tokens);
}

std::string reportPage(const TuningDatabase& database, const SearchLogs& logs) {
  std::map<std::string, Section> sections;
  const auto sectionFor = [&](const TuningEntry& entry) -> Section& {
    return sections.try_emplace(sectionOf(entry), entry).first->second;
  };
  for (const TuningEntry& entry : database.entries()) sectionFor(entry).results += resultRow(entry);
  for (const auto& [key, log] : logs) {
    if (log.trials.empty()) continue;
    const TuningWorkload workload{key.batch, key.context, key.kvHeads, key.tokens};
    Section& section = sectionFor({.device = key.device,
                                   .target = key.target,
                                   .shape = key.shape,
                                   .schedule = log.trials[0].schedule,
                                   .workload = workload,
                                   .name = key.name});
    section.charts += std::format("<figure><figcaption>{}{}{}</figcaption>{}</figure>\n",
                                  labelOf(workload), key.exhaustive ? ", exhaustive" : "",
                                  log.closed ? "" : ", cut short", Chart(log.trials).svg());
    for (const Trial& trial : log.trials) {
      if (!trial.rejection) continue;
      std::string& workloads = section.rejections[{trial.schedule, *trial.rejection}];
      workloads += (workloads.empty() ? "" : "; ") + labelOf(workload);
    }
  }

  std::vector<Section> ordered;
  ordered.reserve(sections.size());
  for (auto& [key, section] : sections) ordered.push_back(std::move(section));
  std::ranges::sort(ordered, {}, &Section::order);
  std::string page(kHead);
  for (const Section& section : ordered) page += section.html();
  return page + (ordered.empty() ? "<p>There are no results.\n" : "");
}

}  // namespace kvx::autotune
