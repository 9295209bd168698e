// What commands say to people.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvx {

// "1 head", "2 heads"
std::string counted(uint64_t count, std::string_view noun);
// "12.5 MB"
std::string formatBytes(uint64_t bytes);

// A line on standard error that rewrites itself and then vanishes; silent off a terminal.
class Progress {
 public:
  explicit Progress(std::string label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(size_t done, size_t total);

 private:
  void draw(const std::string& text) const;

  std::string label_;
  bool onTerminal_;
  std::chrono::steady_clock::time_point drawn_;
};

}  // namespace kvx
