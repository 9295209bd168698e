#include "autotune/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>

namespace kvx::autotune {

Descriptor::Descriptor(const std::filesystem::path& path, int flags)
    : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (const int cause = errno; number_ < 0) {
    throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
  }
}

Descriptor::~Descriptor() { close(number_); }

FileLock::FileLock(const std::filesystem::path& path) : file_(path, O_WRONLY | O_CREAT) {
  if (flock(file_.number(), LOCK_EX) == 0) return;
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), "cannot lock " + path.string());
}

bool FileLock::isOn(const std::filesystem::path& path) const {
  struct stat held{};
  struct stat named{};
  return fstat(file_.number(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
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
