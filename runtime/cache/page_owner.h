// One sequence's memory, behind the one interface that a cache needs of it.
//
// Without a policy, a sequence's length says which pages it needs, so the host owns the page tables
// (host_pages.cpp). Under a policy only the device knows, so the device owns them
// (device_pages.cpp).
#pragma once

#include <memory>

#include "runtime/cache/export_format.h"
#include "runtime/cache/forecast.h"
#include "runtime/cache/head_stream.h"
#include "runtime/cache/status.h"

namespace kvx::runtime {

// What all of a cache's sequences share.
struct CacheResources {
  Driver& driver;
  Heap& heap;
  Staging& staging;
  DeviceStatus& status;
  const Layers& layers;
};

// `taken` is always the steps that the sequence has taken under the current plan. An owner's own
// state counts those steps only after `finishPlan`.
class PageOwner : public Resource {
 public:
  // Fails, naming the sequence by `index`, if it cannot take the steps `next`.
  [[nodiscard]] virtual Forecast forecast(const Steps& taken, const Steps& next,
                                          std::size_t index) const = 0;

  // Growing is all or nothing. The cache counts the demand and reserves it, prepares, and submits
  // the edits. It then applies the change, or abandons it if anything failed.
  virtual void countDemand(const Forecast& forecast, Demand& demand) const = 0;
  virtual void prepare(const Forecast& forecast, Edits& edits) = 0;
  virtual void apply() noexcept = 0;
  virtual void abandon() noexcept = 0;
  // Fills in where an item's head stream lies, or will once a prepared change is applied.
  virtual void bind(std::size_t layerClass, kvx_abi_item& item) const = 0;

  // Notes that every layer has at least one step of the current plan queued.
  virtual void noteStep() noexcept {}
  virtual void finishPlan(const Steps& /*taken*/) noexcept {}
  // Frees the pages that kernels have let go. Every layer has been given `length` tokens or more.
  virtual void collect(std::uint32_t length) noexcept = 0;

  // Reserves the child's memory and copies into it. Nothing can fail once the edits are submitted.
  [[nodiscard]] virtual std::unique_ptr<PageOwner> fork(const Steps& taken, bool deviceIsIdle,
                                                        kvx_stream stream) = 0;
  // Has the host forget whatever lies beyond `length`.
  virtual void truncate(std::uint32_t length) noexcept = 0;

  // The calls from here to `restore` come between plans, when the sequence has `length` tokens.
  //
  // Fails unless the policy lets the last `tokens` be dropped.
  virtual void requireDrop(std::uint32_t /*tokens*/) const {}
  // A policy has acted on the tokens before this.
  [[nodiscard]] virtual std::uint32_t untouchedFrom() const { return 0; }
  // Removes the last `tokens`. `isExact` says that they are within a drop's reach.
  virtual void rewind(std::uint32_t length, std::uint32_t tokens, bool isExact,
                      kvx_stream stream) = 0;
  // `furthest` is the most tokens that the sequence has ever had. It may wait for `stream`.
  [[nodiscard]] virtual HeadStreams inspect(std::uint32_t length, std::uint32_t furthest,
                                            kvx_stream stream) const = 0;
  // What the host knows that the head streams' headers do not tell.
  virtual void save(ExportWriter& /*writer*/) const {}
  virtual void load(ExportReader& /*reader*/, std::uint32_t /*length*/) {}
  // Takes the memory for imported head streams, and completes their headers and their addresses.
  virtual void restore(HeadStreams& streams, bool deviceIsIdle, kvx_stream stream) = 0;

  // No head of the layer has more live tokens than this.
  [[nodiscard]] virtual std::uint32_t mostLive(const Layer& layer, const Steps& taken) const = 0;
  // False until the sequence's first tokens are planned.
  [[nodiscard]] virtual bool holdsMemory() const = 0;
  // Fills in where a head stream lies. `signal` is an index into the policy's signals.
  virtual void locate(const Layer& layer, std::uint32_t head, std::uint32_t signal,
                      kvx_abi_read_args& arguments) const = 0;

  // These mean nothing without a policy.
  virtual void setBudget(const kvx_abi_budget_request& /*budget*/) {}
  [[nodiscard]] virtual kvx_abi_budget_request budget() const { return {}; }
  virtual void declarePrompt(std::uint32_t /*end*/) {}
  // These two come between plans. `amend` runs the evict kernel on one layer.
  virtual void evict(bool /*deviceIsIdle*/, kvx_stream /*stream*/) {}
  virtual void amend(const Layer& /*layer*/, const kvx_abi_policy_args& /*arguments*/,
                     kvx_stream /*stream*/) {}
};

std::unique_ptr<PageOwner> ownPagesOnHost(const CacheResources& cache);
std::unique_ptr<PageOwner> ownPagesOnDevice(const CacheResources& cache);

}  // namespace kvx::runtime
