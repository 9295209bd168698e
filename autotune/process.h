// Child processes, and the descriptors and locks that processes share.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kvx::autotune {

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

// Waits until no other process holds the file. The system frees it if the holder dies.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);

  // False if the holder before removed the file, so that the lock excludes nobody.
  [[nodiscard]] bool isOn(const std::filesystem::path& path) const;

 private:
  Descriptor file_;
};

// Is killed with this object, unless it has ended.
class Child {
 public:
  struct Streams {
    int input, output, errors;
  };

  // Looks command[0] up on PATH; no shell is involved.
  Child(std::vector<std::string> command, const Streams& streams);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { stop(); }

  // These give the status that waitpid does.
  std::optional<int> ended();
  int stop();

 private:
  pid_t id_ = 0;
  std::optional<int> status_;
};

// "Segmentation fault", "status 3"
std::string describeEnd(int status);

}  // namespace kvx::autotune
