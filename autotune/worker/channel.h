// Lines of JSON between kvx-tune and its worker, over a socket.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "autotune/deadline.h"
#include "autotune/worker/worker.h"

namespace kvx::autotune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceFacts, id, name, target, targetReason, driver, isCpu,
                                   cacheBytes, freeBytes, computeUnits)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Workload, batch, context, tokens, isPrompt)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Effort, steps, replays, rotateBytes, maxCopies)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, schedule, library)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timing, microseconds, spread, fastest)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, layer, workload, effort, candidates, giveUpAbove,
                                   timeReadOnly)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measurement, steps, readOnlyUs)

class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  // If the other side has gone, the next receive says so.
  void send(const nlohmann::json& message) const {
    const std::string line =
        message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
    for (std::string_view rest = line; !rest.empty();) {
      const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0) return;
      rest.remove_prefix(sent);
    }
  }

  // Nothing if the other side has gone. Throws OutOfTime.
  std::optional<nlohmann::json> receive(const Deadline& deadline) {
    while (received_.find('\n') == std::string::npos) {
      pollfd ready{.fd = socket_, .events = POLLIN};
      if (poll(&ready, 1, static_cast<int>(std::ceil(std::min(deadline.left(), 1.0) * 1e3))) <= 0) {
        deadline.check();
        continue;
      }
      std::array<char, 4096> buffer{};
      const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
      if (count <= 0) return std::nullopt;
      received_.append(buffer.data(), count);
    }
    const std::string line = received_.substr(0, received_.find('\n') + 1);
    received_.erase(0, line.size());
    return nlohmann::json::parse(line);
  }

 private:
  int socket_;
  std::string received_;
};

}  // namespace kvx::autotune
