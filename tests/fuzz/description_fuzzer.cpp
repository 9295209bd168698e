// A Vulkan device's description.
#include "abi/vulkan/description.h"
#include "tests/fuzz/fuzz.h"

void kvx::fuzz::tryInput(std::string_view bytes) {
  using namespace vulkan;
  std::string text;
  try {
    text = printDescription(parseDescription(bytes, "input"));
  } catch (const std::invalid_argument& error) {
    return expect(std::string_view(error.what()).starts_with("input"), "a refusal names the file");
  }
  expect(printDescription(parseDescription(text, "output")) == text,
         "what is written is read back");
}
