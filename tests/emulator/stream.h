// Queues of work. Work runs as late as it may, when the host waits for it, so that a missing wait
// or a buffer that is reused too soon gives a wrong result every time.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace kvx::emulator {

using Work = std::function<void()>;
class Stream;

// A point in a stream.
struct Marker {
  std::shared_ptr<Stream> stream;
  std::uint64_t count = 0;  // of the work before it

  [[nodiscard]] bool reached() const;
  void reach() const;
};

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  // A blocking stream and the default stream wait for each other's earlier work.
  static Stream& create(bool blocking);
  static Stream& standard();
  static void finishAll();
  // Waits for the stream and deletes it.
  void destroy();

  void enqueue(Work work);
  Marker end();
  void finish();
  [[nodiscard]] bool blocking() const { return blocking_; }

 private:
  friend struct Marker;
  explicit Stream(bool blocking) : blocking_(blocking) {}

  bool blocking_;
  std::deque<Work> queue_;
  std::uint64_t done_ = 0;
};

}  // namespace kvx::emulator
