// Child processes, and the descriptors and locks that processes share.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kvx {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  // Creates the file if `flags` say so. The error names it.
  Descriptor(const std::filesystem::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

// A lock among processes. It ends with this object, or when its holder dies.
class LockFile {
 public:
  // Creates the file if need be, and does not lock it yet.
  explicit LockFile(std::filesystem::path path);

  // These give up what this object holds, and wait until nobody holds the file, or owns it.
  void own() const;
  void share() const;
  void release() const;
  // False if the holder before removed the file, so that the lock excludes nobody.
  [[nodiscard]] bool isCurrent() const;

 private:
  void set(int operation) const;

  std::filesystem::path path_;
  Descriptor file_;
};

// Is stopped with this object, unless it has ended.
class Child {
 public:
  struct StandardFiles {
    int input, output, errors;
  };

  // Looks command[0] up on PATH; no shell is involved.
  // One that has files to remove is stopped by SIGTERM.
  Child(std::vector<std::string> command, const StandardFiles& files, int stopSignal = SIGKILL);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { stop(); }

  // It, and all that it starts from now on, then give way to other processes.
  void lowerPriority() const;
  // These give the status that waitpid does.
  std::optional<int> ended();
  int stop();

 private:
  pid_t id_ = 0;
  int stopSignal_;
  std::optional<int> status_;
};

// Runs a program that starts others and makes temporary files, as a C compiler does. They go to
// `temporaryFolder`, and its messages to `log`. If interrupted, this kills every one of those
// processes and throws Interrupted. Gives the status that waitpid does.
int runToEnd(std::vector<std::string> command, const std::filesystem::path& log,
             const std::filesystem::path& temporaryFolder);

// "Segmentation fault", "status 3"
std::string describeEnd(int status);

}  // namespace kvx
