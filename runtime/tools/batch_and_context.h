// A workload as the commands' flags give it: "32x8192".
#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace kvx::tools {

struct BatchAndContext {
  uint32_t batch = 0, context = 0;
};

// Each is from 1 to that of `most`. Throws std::invalid_argument.
inline BatchAndContext parseBatchAndContext(std::string_view text, BatchAndContext most) {
  const auto read = [](std::string_view digits, uint32_t limit, uint32_t& count) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
    return error == std::errc() && end == digits.data() + digits.size() && count >= 1 &&
           count <= limit;
  };
  const size_t cross = text.find_first_of("xX");
  BatchAndContext parsed;
  if (cross == std::string_view::npos || !read(text.substr(0, cross), most.batch, parsed.batch) ||
      !read(text.substr(cross + 1), most.context, parsed.context)) {
    throw std::invalid_argument(
        "'" + std::string(text) + "' is not BATCHxCONTEXT, such as 32x8192, with a batch of 1 to " +
        std::to_string(most.batch) + " and a context of 1 to " + std::to_string(most.context));
  }
  return parsed;
}

}  // namespace kvx::tools
