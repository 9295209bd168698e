#include "support/numbers.h"

#include <cctype>
#include <format>

namespace kvx {
namespace {

constexpr std::string_view kPrefixes = "kmgtpe";

// A number, and the letters after it in lower case.
struct Quantity {
  explicit Quantity(std::string_view text) : number(text) {
    while (!number.empty() && std::isalpha(static_cast<unsigned char>(number.back())) != 0) {
      number.remove_suffix(1);
    }
    for (const unsigned char letter : text.substr(number.size())) {
      unit += static_cast<char>(std::tolower(letter));
    }
    while (number.ends_with(' ')) number.remove_suffix(1);
  }

  std::string_view number;
  std::string unit;
};

// 0 unless the text is a count from 1 to `most`.
uint32_t countOf(std::string_view text, uint32_t most) try {
  const auto [number, unit] = Quantity(text);
  if (!unit.empty() && unit != "k" && unit != "m") return 0;
  const int shift = unit.empty() ? 0 : unit == "k" ? 10 : 20;
  const uint64_t count = uint64_t{parseNumber<uint32_t>(number)} << shift;
  return count <= most ? count : 0;
} catch (const std::invalid_argument&) {
  return 0;
}

}  // namespace

uint64_t parseBytes(std::string_view text) {
  refuseComma(text);
  auto [number, unit] = Quantity(text);
  if (unit.ends_with('b')) unit.pop_back();
  const bool isBinary = unit.size() == 2 && unit.back() == 'i';
  const size_t prefix = unit.empty() ? 0 : kPrefixes.find(unit.front());
  if (number.empty() || prefix == std::string_view::npos || (unit.size() > 1 && !isBinary)) {
    refuseText(text, "is not a size, such as 80GiB, 1.5GB or 512MiB");
  }
  const size_t power = unit.empty() ? 0 : prefix + 1;
  const double bytes = parseNumber<double>(number) * std::pow(isBinary ? 1024 : 1000, power);
  if (bytes < 0 || bytes >= 0x1p64) refuseText(text, "is out of range");
  return static_cast<uint64_t>(std::round(bytes));
}

BatchAndContext parseBatchAndContext(std::string_view text, BatchAndContext most) {
  if (const size_t comma = text.find(',');
      text.find_first_of("xX") < comma &&
      text.find_first_of("xX", comma) != std::string_view::npos) {
    refuseText(text, "is a list; give one BATCHxCONTEXT");
  }
  refuseComma(text);
  if (const size_t cross = text.find_first_of("xX"); cross != std::string_view::npos) {
    const BatchAndContext parsed{countOf(text.substr(0, cross), most.batch),
                                 countOf(text.substr(cross + 1), most.context)};
    if (parsed.batch != 0 && parsed.context != 0) return parsed;
  }
  refuseText(text, std::format("is not BATCHxCONTEXT, such as 32x8192 or 1x128k, with a batch of 1 "
                               "to {} and a context of 1 to {}",
                               most.batch, most.context));
}

}  // namespace kvx
