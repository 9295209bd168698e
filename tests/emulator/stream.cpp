#include "tests/emulator/stream.h"

namespace kvx::emulator {
namespace {

// As on a GPU, a host that runs this far ahead is made to wait.
constexpr std::size_t kQueueDepth = 1024;

std::vector<std::shared_ptr<Stream>>& streams = *new std::vector<std::shared_ptr<Stream>>;

}  // namespace

bool Marker::reached() const { return !stream || stream->done_ >= count; }

void Marker::reach() const {
  while (!reached()) {
    stream->queue_.front()();
    stream->queue_.pop_front();
    ++stream->done_;
  }
}

Stream& Stream::create(bool blocking) { return *streams.emplace_back(new Stream(blocking)); }

Stream& Stream::standard() {
  static Stream& stream = create(false);
  return stream;
}

void Stream::finishAll() {
  for (const auto& stream : streams) stream->end().reach();
}

void Stream::destroy() {
  end().reach();
  std::erase(streams, shared_from_this());
}

void Stream::enqueue(Work work) {
  std::vector<Marker> earlier;
  if (blocking_) {
    earlier.push_back(standard().end());
  } else if (this == &standard()) {
    for (const auto& other : streams) {
      if (other->blocking_) earlier.push_back(other->end());
    }
  }
  queue_.emplace_back([earlier = std::move(earlier), work = std::move(work)] {
    for (const Marker& marker : earlier) marker.reach();
    work();
  });
  if (queue_.size() > kQueueDepth) Marker{shared_from_this(), done_ + 1}.reach();
}

Marker Stream::end() { return {shared_from_this(), done_ + queue_.size()}; }

void Stream::finish() {
  enqueue([] {});
  end().reach();
}

}  // namespace kvx::emulator
