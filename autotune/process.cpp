#include "autotune/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>
#include <utility>

#include "autotune/interruption.h"

namespace kvx::autotune {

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

Child::Child(std::vector<std::string> command, const Streams& streams) {
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, streams.input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, streams.output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, streams.errors, STDERR_FILENO);
  const int error = posix_spawnp(&id_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot run " + command[0]);
  }
}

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
    kill(id_, SIGKILL);
    waitpid(id_, &status_.emplace(), 0);
  }
  return *status_;
}

std::string describeEnd(int status) {
  return WIFSIGNALED(status) ? strsignal(WTERMSIG(status))
                             : "status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace kvx::autotune
