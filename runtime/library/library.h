// A generated library, checked, with its tuning database.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abi/tuning_db.h"
#include "runtime/device/driver.h"
#include "runtime/library/description.h"
#include "runtime/library/shared_object.h"

namespace kvx::runtime {

struct TargetChoice {
  std::string target;  // empty if none suits the device
  std::string reason;
};

class Library {
 public:
  // `tuning` may be null.
  Library(const std::filesystem::path& path, const char* tuning);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() { *released_ = true; }

  // Set once the library is gone. Unlike weak_ptr::expired, reading it orders the reader after
  // every thread that used the library.
  [[nodiscard]] std::shared_ptr<const std::atomic<bool>> released() const { return released_; }

  [[nodiscard]] const kvx_abi_library& abi() const { return description_.abi(); }
  // These take the model's layer numbers. The first fails unless that layer has a KV cache.
  [[nodiscard]] const kvx_abi_layer_class& classOf(std::uint32_t layer) const;
  [[nodiscard]] std::uint32_t cachedLayersBefore(std::uint32_t layer) const;
  [[nodiscard]] DLDataType dtype() const;
  [[nodiscard]] const TuningDatabase& tuning() const { return tuning_; }
  [[nodiscard]] const std::optional<std::string>& warning() const { return warning_; }
  [[nodiscard]] const std::string& targets() const { return targets_; }
  // The names of the policy's signals, with commas between them.
  [[nodiscard]] const std::string& signals() const { return signals_; }
  [[nodiscard]] std::span<const kvx_abi_kernel> kernels() const {
    return {abi().kernels, abi().kernel_count};
  }

  // The target that suits the device best, among those whose kernels it can run.
  [[nodiscard]] TargetChoice chooseTarget(const Driver& driver) const;
  [[nodiscard]] bool runsOn(const Driver& driver) const {
    return !chooseTarget(driver).target.empty();
  }
  // The chosen target's kernels for a role that fit the device. Fails if none does. `layerClass` is
  // ignored for a role that belongs to no class.
  [[nodiscard]] std::vector<const kvx_abi_kernel*> kernelsFor(const Driver& driver,
                                                              std::uint32_t role,
                                                              std::uint32_t layerClass = 0) const;

 private:
  std::filesystem::path file_;
  SharedObject object_;
  Description description_;
  std::string targets_;
  std::string signals_;
  TuningDatabase tuning_;
  std::optional<std::string> warning_;
  std::shared_ptr<std::atomic<bool>> released_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace kvx::runtime
