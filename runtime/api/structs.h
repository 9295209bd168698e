// The structs of kvx.h grow at their ends, so a caller's may be shorter or longer than ours.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "runtime/error.h"

namespace kvx::runtime {

inline constexpr std::size_t kMaxStructBytes = 4096;

template <typename Struct>
std::size_t callersSize(const Struct* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  const std::size_t size = pointer->struct_size;
  // The lower bound also catches the size of a pointer, given by mistake.
  require(size > sizeof size && size % alignof(Struct) == 0 && size <= kMaxStructBytes, name,
          ": struct_size is ", size, "; set it to the struct's sizeof, ", sizeof(Struct));
  return size;
}

// Fields that an older caller lacks are zero. A newer one may use only what this runtime knows.
template <typename Struct>
Struct readStruct(const Struct* pointer, const char* name) {
  const std::span bytes(reinterpret_cast<const char*>(pointer), callersSize(pointer, name));
  const std::size_t known = std::min(bytes.size(), sizeof(Struct));
  require(std::ranges::all_of(bytes.subspan(known), [](char byte) { return byte == 0; }), name,
          " sets a field that kvx ", KVX_VERSION, " does not know");
  Struct copy{};
  std::memcpy(&copy, pointer, known);
  return copy;
}

// Writes the fields that both sides know.
template <typename Struct>
void writeStruct(Struct* pointer, const char* name, Struct value) {
  value.struct_size = callersSize(pointer, name);
  std::memcpy(pointer, &value, std::min(value.struct_size, sizeof value));
}

}  // namespace kvx::runtime
