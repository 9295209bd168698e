#include "support/terminal.h"

#include <unistd.h>

#include <format>
#include <iostream>
#include <utility>

namespace kvx {

std::string counted(uint64_t count, std::string_view noun) {
  return std::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string formatBytes(uint64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return std::format("{:.2f} GB", size / 1e9);
  if (size >= 1e6) return std::format("{:.1f} MB", size / 1e6);
  return std::format("{:.1f} kB", size / 1e3);
}

Progress::Progress(std::string label)
    : label_(std::move(label)), onTerminal_(isatty(STDERR_FILENO) != 0) {
  draw(label_);
}

Progress::~Progress() { draw(""); }

void Progress::show(size_t done, size_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (now - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = now;
  draw(std::format("{} {}/{}", label_, done, total));
}

void Progress::draw(const std::string& text) const {
  if (onTerminal_) std::cerr << "\r\033[K" << text;
}

}  // namespace kvx
