// An exported sequence. Most of one must be right for its later counts to be read at all, so an
// input only changes a valid export: a byte that picks the library, and then offsets of 2 bytes,
// each with the 4 bytes to put there. The checksum is made right again.
#include <array>
#include <cstring>

#include "runtime/api/internal.h"
#include "runtime/cache/export_format.h"
#include "tests/fuzz/fuzz.h"
#include "tests/runtime/host_driver.h"

namespace kvx::fuzz {
namespace {

void must(kvx_status status) { expect(status == KVX_OK, kvx_last_error()); }

std::vector<std::byte> exportOf(kvx_sequence* sequence) {
  std::size_t bytes = 0;
  must(kvx_sequence_export(sequence, nullptr, 0, nullptr, &bytes));
  std::vector<std::byte> data(bytes);
  must(kvx_sequence_export(sequence, data.data(), bytes, nullptr, &bytes));
  return data;
}

// A cache on the host's stand-in for a device, which fails on any stray access.
struct Subject {
  explicit Subject(const std::string& variant, std::uint32_t tokens = 100)
      : device(runtime::deviceFor(driver)) {
    must(kvx_library_load((KVX_TEST_LIBRARIES "/" + variant).c_str(), nullptr, &library));
    driver->library = &runtime::descriptionOf(library);
    must(kvx_cache_create(library, device, nullptr, &cache));
    kvx_sequence* sequence = nullptr;
    must(kvx_sequence_create(cache, &sequence));
    append(sequence, tokens);
    valid = exportOf(sequence);
    kvx_sequence_release(sequence);
  }

  void append(kvx_sequence* sequence, std::uint32_t tokens) const {
    const kvx_plan plan{sizeof plan, 1, &sequence, &tokens, 1, 1};
    must(kvx_cache_plan(cache, &plan, nullptr));
    std::array<std::int64_t, 3> shape{tokens, 4, 8};
    const auto memory =
        driver->allocate(std::size_t{tokens} * 4 * 8 * 2, runtime::Memory::HostVisible);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): DLTensor holds device addresses as pointers
    const DLTensor q{reinterpret_cast<void*>(memory->address()),
                     driver->properties().tensors,
                     3,
                     {kDLFloat, 16, 1},
                     shape.data()};
    std::array<std::int64_t, 3> storedShape{tokens, 2, 8};
    DLTensor stored = q;
    stored.shape = storedShape.data();
    std::int64_t heads = 4;
    const DLTensor sinks{q.data, q.device, 1, {kDLFloat, 32, 1}, &heads};
    for (std::uint32_t layer = 0; layer < 3; ++layer) {
      const kvx_step step{.struct_size = sizeof step,
                          .layer = layer,
                          .q = &q,
                          .k = &stored,
                          .v = &stored,
                          .sinks = layer == 1 ? &sinks : nullptr};
      must(kvx_cache_append(cache, &step, nullptr));
    }
    must(kvx_device_wait(device, nullptr));
  }

  std::shared_ptr<runtime::HostDriver> driver = std::make_shared<runtime::HostDriver>();
  kvx_device* device;
  kvx_library* library = nullptr;
  kvx_cache* cache = nullptr;
  std::vector<std::byte> valid;
};

}  // namespace

void tryInput(std::string_view bytes) {
  // The stand-in cannot choose one set for all layers, so that sequence is within its budget.
  static const auto* subjects =
      new std::array{Subject("good"), Subject("always"), Subject("prompt"), Subject("shared"),
                     Subject("one_set", 50)};
  if (bytes.empty()) return;
  const Subject& subject = (*subjects)[static_cast<unsigned char>(bytes[0]) % subjects->size()];
  std::vector<std::byte> data = subject.valid;
  for (bytes.remove_prefix(1); bytes.size() >= 6; bytes.remove_prefix(6)) {
    std::uint16_t at = 0;
    std::memcpy(&at, bytes.data(), sizeof at);
    std::memcpy(&data[at % (data.size() - 3)], bytes.data() + sizeof at, 4);
  }
  if (bytes.size() == 1) data.resize(data.size() + static_cast<signed char>(bytes[0]));
  runtime::sealExport(data);

  kvx_sequence* sequence = nullptr;
  const kvx_status status =
      kvx_sequence_import(subject.cache, data.data(), data.size(), nullptr, &sequence);
  if (status != KVX_OK) {
    expect(data != subject.valid, kvx_last_error());
    return expect(status == KVX_INVALID_ARGUMENT || status == KVX_INCOMPATIBLE, kvx_last_error());
  }
  const std::vector<std::byte> again = exportOf(sequence);
  kvx_sequence_release(sequence);
  must(kvx_sequence_import(subject.cache, again.data(), again.size(), nullptr, &sequence));
  expect(exportOf(sequence) == again, "what is exported is imported as it was");
  kvx_sequence_release(sequence);
}

}  // namespace kvx::fuzz
