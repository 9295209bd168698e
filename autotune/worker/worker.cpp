#include "autotune/worker/worker.h"

#include <unistd.h>

#include <cerrno>
#include <format>
#include <system_error>
#include <utility>

#include "autotune/worker/channel.h"
#include "support/process.h"

namespace kvx::autotune {
namespace {

std::array<int, 2> socketPair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot talk to a worker");
  }
  return ends;
}

}  // namespace

struct Worker::Process {
  Process(std::array<int, 2> ends, const std::string& library, const std::string& device,
          const std::string& lock)
      : socket(ends[0]),
        channel(ends[0]),
        // Whatever a driver prints stays out of this program's report.
        child({"/proc/self/exe", kWorkerCommand, library, device, lock},
              {Descriptor(ends[1]).number(), STDERR_FILENO, STDERR_FILENO}) {}

  Descriptor socket;
  Channel channel;
  Child child;
};

Worker::Worker(std::string library, std::string device, std::string lock, const Deadline& deadline)
    : library_(std::move(library)),
      lock_(std::move(lock)),
      facts_{.id = std::move(device)},
      process_(start(deadline)) {}

Worker::~Worker() = default;

void Worker::stop() { process_.reset(); }

std::unique_ptr<Worker::Process> Worker::start(const Deadline& deadline) {
  auto process = std::make_unique<Process>(socketPair(), library_, facts_.id, lock_);
  const auto greeting = process->channel.receive(deadline);
  checkInterruption();
  if (!greeting) {
    throw std::runtime_error("the worker died opening the device: " +
                             describeEnd(process->child.stop()));
  }
  if (greeting->contains("error")) throw std::runtime_error(greeting->at("error"));
  greeting->get_to(facts_);
  return process;
}

Measurement Worker::measure(const Request& request, double patience, const Deadline& deadline) {
  deadline.check();
  std::unique_ptr<Process> process = process_ ? std::move(process_) : start(deadline);
  process->channel.send(request);

  nlohmann::json running;  // a candidate's index, or null for the worker's own work
  const auto blame = [&](const std::string& why) {
    checkInterruption();  // Ctrl-C reaches the worker too, and is no candidate's fault
    if (!running.is_null()) throw Rejection(running, why);
    throw std::runtime_error(std::format("the worker failed outside a candidate, at {}: {}",
                                         request.workload.text(), why));
  };
  while (true) {
    deadline.check();
    std::optional<nlohmann::json> message;
    try {
      message = process->channel.receive(
          running.is_null() || deadline.left() < patience ? deadline : Deadline(patience));
    } catch (const OutOfTime&) {
      deadline.check();
      blame(std::format("it hung: no progress in {} s", patience));
    }
    if (!message) {
      blame("it crashed: " + describeEnd(process->child.stop()));
    } else if (message->contains("running")) {
      running = message->at("running");
    } else if (message->contains("rejected")) {
      blame(message->at("rejected"));
    } else if (message->contains("full")) {
      throw DoesNotFit(message->at("full").get<std::string>());
    } else if (message->contains("error")) {
      throw std::runtime_error(message->at("error"));
    } else {
      process_ = std::move(process);
      return *message;
    }
  }
}

}  // namespace kvx::autotune
