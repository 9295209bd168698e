// Numbers as the commands' flags give them. Failures are std::invalid_argument, which quotes the
// text and leaves naming the flag to the caller.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace kvx {

[[noreturn]] inline void refuseText(std::string_view text, const std::string& problem) {
  throw std::invalid_argument("'" + std::string(text) + "' " + problem);
}

// A comma is a decimal mark to some and separates thousands for others, so it is never read.
inline void refuseComma(std::string_view text) {
  if (text.find(',') == std::string_view::npos) return;
  refuseText(text, "has a comma; write decimals with a point, and no separator of thousands");
}

// The whole text must be one finite decimal number.
template <typename Number>
Number parseNumber(std::string_view text) {
  refuseComma(text);
  const bool hasPlus = text.starts_with('+') && !text.starts_with("+-");
  const char* end = text.data() + text.size();
  Number number{};
  const auto [stop, error] = std::from_chars(text.data() + (hasPlus ? 1 : 0), end, number);
  if (stop == end && error == std::errc::result_out_of_range) refuseText(text, "is out of range");
  if (stop == end && error == std::errc() && std::isfinite(number)) return number;
  if (std::is_floating_point_v<Number>) refuseText(text, "is not a finite decimal number");
  refuseText(text, std::is_signed_v<Number> ? "is not a whole decimal number"
                                            : "is not a whole decimal number of 0 or more");
}

// "80GiB", "1.5 GB" or a count of bytes. G and GB are powers of 1000, and Gi and GiB of 1024.
uint64_t parseBytes(std::string_view text);

struct BatchAndContext {
  uint32_t batch = 0, context = 0;
};

// "32x8192" or "1x128k", where k is 1024 and m is 1024 k. Each is from 1 to that of `most`.
BatchAndContext parseBatchAndContext(std::string_view text, BatchAndContext most);

}  // namespace kvx
