#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "support/interruption.h"

namespace kvx {
namespace {

std::vector<char*> pointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

pid_t spawn(std::vector<std::string> command, const Child::StandardFiles& files,
            char* const* environment, bool leadsGroup) {
  const std::vector<char*> argv = pointersTo(command);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, files.input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, files.output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, files.errors, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (leadsGroup) posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t id = 0;
  const int error = posix_spawnp(&id, argv[0], &actions, &attributes, argv.data(), environment);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot run " + command[0]);
  }
  return id;
}

// `id` is as for waitpid. False if there is no such child.
bool reap(pid_t id, int* status) {
  while (waitpid(id, status, 0) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

}  // namespace

Descriptor::Descriptor(const std::filesystem::path& path, int flags)
    : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (const int cause = errno; number_ < 0) {
    throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
  }
}

Descriptor::~Descriptor() { close(number_); }

LockFile::LockFile(std::filesystem::path path)
    : path_(std::move(path)), file_(path_, O_RDWR | O_CREAT) {}

void LockFile::own() const { set(LOCK_EX); }
void LockFile::share() const { set(LOCK_SH); }
void LockFile::release() const { set(LOCK_UN); }

void LockFile::set(int operation) const {
  while (flock(file_.number(), operation) != 0) {
    if (const int cause = errno; cause != EINTR) {
      throw std::system_error(cause, std::generic_category(), "cannot lock " + path_.string());
    }
    checkInterruption();
  }
}

bool LockFile::isCurrent() const {
  struct stat held{};
  struct stat named{};
  return fstat(file_.number(), &held) == 0 && stat(path_.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

Child::Child(std::vector<std::string> command, const StandardFiles& files, int stopSignal)
    : id_(spawn(std::move(command), files, environ, /*leadsGroup=*/false)),
      stopSignal_(stopSignal) {}

void Child::lowerPriority() const {
  constexpr int kNiceness = 10;  // the most would starve it on a busy machine
  setpriority(PRIO_PROCESS, id_, kNiceness);
}

std::optional<int> Child::ended() {
  if (int status = 0; !status_ && waitpid(id_, &status, WNOHANG) != 0) status_ = status;
  return status_;
}

int Child::stop() {
  if (!status_) {
    kill(id_, stopSignal_);
    reap(id_, &status_.emplace());
  }
  return *status_;
}

int runToEnd(std::vector<std::string> command, const std::filesystem::path& log,
             const std::filesystem::path& temporaryFolder) {
  std::vector<std::string> variables = {"TMPDIR=" + temporaryFolder.string()};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("TMPDIR=")) variables.emplace_back(*variable);
  }
  const Descriptor nothing("/dev/null", O_RDONLY);
  const Descriptor messages(log, O_WRONLY | O_CREAT | O_TRUNC);
  const DeferredInterruptions deferred;
  // Its orphans become this process's children, so that their end can be waited for.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t group =
      spawn(std::move(command), {nothing.number(), messages.number(), messages.number()},
            pointersTo(variables).data(), /*leadsGroup=*/true);
  int status = 0;
  try {
    // A wait would miss a signal that came just before it, or to another thread.
    while (waitpid(group, &status, WNOHANG) == 0) {
      checkInterruption();
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  } catch (const Interrupted&) {
    kill(-group, SIGKILL);
    while (reap(-group, nullptr)) continue;
    throw;
  }
  return status;
}

std::string describeEnd(int status) {
  return WIFSIGNALED(status) ? strsignal(WTERMSIG(status))
                             : "status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace kvx
