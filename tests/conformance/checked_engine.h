// A small engine on the paged API, with the reference kept in step beside it. Its blocks start as
// NaN, are handed out in no order, and are never cleared. Any difference stops the test.
#pragma once

#include <list>
#include <map>

#include "kvx/kvx_paged.h"
#include "tests/conformance/checked_cache.h"

namespace kvx::conformance {

struct EngineOptions {
  int units = 1;     // in a block
  int tailRows = 0;  // in a block of a tail that is kept by position; 0: a ring for each request
  int maxDraft = 4;
  int blocks = 0;
  bool headsOutermost = false;
  const char* schedule = nullptr;
  int maxLength = 1200;
  std::uint8_t fill = 0xff;  // every byte of the blocks, at first
};

struct Request {
  int slot = 0;  // of the engine's few, each with blocks of its own
  unsigned seed = 0;
  int length = 0;
  std::vector<int> table, tailTable;
  std::vector<reference::Tokens> originals;  // by KV head
};

struct Turn {
  std::reference_wrapper<Request> request;
  int tokens;
};
using Turns = std::vector<Turn>;

// Device memory as a tensor of any type and strides.
class RawTensor {
 public:
  RawTensor(DLDataType type, std::vector<std::int64_t> shape, bool swapsOuterAxes = false,
            std::uint8_t fill = 0xff);
  void upload(std::span<const std::int32_t> numbers) const;
  [[nodiscard]] DLTensor* get();

 private:
  std::vector<std::int64_t> shape_, strides_;
  DeviceMemory memory_;
  DLTensor view_{};
};

// The first layer of a spec.
class CheckedEngine {
 public:
  static constexpr int kSlots = 6;
  static constexpr int kMostRows = 1500;

  explicit CheckedEngine(Spec spec, const EngineOptions& options = {}, kvx_stream stream = nullptr);

  Request& create();
  // A new request whose first `blocks` blocks are the parent's. The parent may still have to fill
  // them, in a step in which it comes before the new request.
  Request& share(const Request& parent, int blocks);
  void rewind(Request& request, int tokens);
  void release(Request& request);

  // Between the write and the attention, holds each request's tokens against the formats'
  // definitions. Then holds the output against attention over those tokens.
  Output step(const Turns& turns);
  // Checks nothing, and so is quick.
  void feed(const Turns& turns);
  // Does not even attend, which is enough while the requests' tails are empty.
  void write(const Turns& turns);

  // The parts of a step, for tests that put them together otherwise.
  struct Tensors {
    StepTensors step;
    RawTensor queryStart, seqLens, table, tailTable;
    int rows, longest;
  };
  [[nodiscard]] Tensors tensorsFor(const Turns& turns) const;
  void upload(const Turns& turns, Tensors& tensors);
  [[nodiscard]] kvx_paged_batch batchOf(Tensors& tensors);
  [[nodiscard]] kvx_paged_pool poolOf(Tensors& tensors);
  void launch(Tensors& tensors, const std::function<void()>& afterWrite = [] {});
  [[nodiscard]] Output download(const Turns& turns, const Tensors& tensors) const;

  [[nodiscard]] const kvx_paged* handle() const { return paged_.get(); }
  [[nodiscard]] const kvx_paged_layout& layout() const { return layout_; }
  [[nodiscard]] int blockTokens() const {
    return options_.units * static_cast<int>(layout_.unit_tokens);
  }
  [[nodiscard]] bool hasFreeSlot() const { return std::ranges::count(users_, 0) > 0; }
  [[nodiscard]] bool canShare() const { return !layout_.tail_slides || options_.tailRows > 0; }
  [[nodiscard]] const kvx_paged_work& latestWork() const { return work_; }

 private:
  [[nodiscard]] std::vector<float> makeUp(const Request& request, Role role, int head,
                                          int position) const;
  void planAndWrite(Tensors& tensors);
  void uploadTables(const Turns& turns, Tensors& tensors) const;
  [[nodiscard]] std::vector<reference::Tokens> held(const Request& request, int length, int row,
                                                    Tensors& tensors);
  void checkOutput(const Turn& turn, std::vector<reference::Tokens> before, const Output& output,
                   int firstRow) const;
  [[noreturn]] void fail(const std::string& what) const;

  Spec spec_;
  Layer layer_;
  EngineOptions options_;
  kvx_stream stream_;
  kvx_paged_layout layout_{.struct_size = sizeof layout_};
  std::shared_ptr<kvx_paged> paged_;
  int width_ = 0, tailWidth_ = 1;
  std::optional<RawTensor> blocks_, tail_, workspace_;
  std::vector<float> sinks_;
  kvx_paged_work work_{.struct_size = sizeof work_};
  std::list<Request> requests_;
  std::map<const Request*, const Request*> inherits_;  // tokens that its parent has yet to get
  std::array<int, kSlots> users_{};                    // of each slot's blocks
  std::map<const Request*, std::vector<int>> slotsUsed_;
  unsigned nextSeed_ = 0;
};

}  // namespace kvx::conformance
