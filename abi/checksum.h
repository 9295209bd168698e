// A generated library's checksum, which kvx-gen writes and the runtime verifies before it loads any
// code. It is the library's ELF build ID, after a tag. Linkers put that in the file's first page,
// so a page that is lost takes either the ELF header with it or nothing that the check needs.
#pragma once

#include <link.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace kvx {

// Its last byte is the format's version. The checksum's 8 bytes follow it.
inline constexpr std::string_view kChecksumTag = "\xffkvxsum\x01";

// Where the checksum lies. A library that was built by hand has none.
inline std::optional<std::size_t> findChecksum(std::string_view library) {
  constexpr std::size_t kPageBytes = 4096;
  const std::size_t tag = library.substr(0, kPageBytes).find(kChecksumTag);
  const std::size_t at = tag + kChecksumTag.size();
  if (tag == std::string_view::npos || at + sizeof(std::uint64_t) > library.size()) return {};
  return at;
}

// `library` must hold its ELF header and all its program headers.
inline ElfW(Phdr)
    segmentOf(std::string_view library, const ElfW(Ehdr) & header, std::size_t index) {
  ElfW(Phdr) segment{};
  std::memcpy(&segment, library.data() + header.e_phoff + index * sizeof segment, sizeof segment);
  return segment;
}

// FNV-1a of the segments that are loaded, which must lie within `library`. It leaves out the
// checksum itself, and the ELF header, which `strip` rewrites.
inline std::uint64_t computeChecksum(std::string_view library, std::size_t checksumAt) {
  ElfW(Ehdr) header{};
  std::memcpy(&header, library.data(), sizeof header);
  std::uint64_t hash = 0xcbf29ce484222325;
  for (std::size_t index = 0; index < header.e_phnum; ++index) {
    const ElfW(Phdr) segment = segmentOf(library, header, index);
    if (segment.p_type != PT_LOAD) continue;
    const std::size_t end = segment.p_offset + segment.p_filesz;
    for (std::size_t at = std::max(segment.p_offset, sizeof header); at < end; ++at) {
      if (at >= checksumAt && at < checksumAt + sizeof hash) continue;
      hash = (hash ^ static_cast<unsigned char>(library[at])) * 0x100000001b3;
    }
  }
  return hash;
}

}  // namespace kvx
