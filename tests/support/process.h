// Runs other programs, and keeps what they make in a folder that several processes may share.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace kvx::support {

struct Finished {
  int status = 0;  // the exit status, or 128 plus the signal
  std::string output;
  std::string errors;
};

// Looks command[0] up on PATH; no shell is involved. Throws if it cannot be started.
Finished run(const std::vector<std::string>& command);

std::string readFile(const std::filesystem::path& path);
void writeFile(const std::filesystem::path& path, const std::string& text);

// The entry of `folder` that belongs to `key`. If there is none, one process has `make` fill a
// draft folder, which then becomes the entry, while the others wait. `make` fails by throwing.
std::filesystem::path cached(const std::filesystem::path& folder, const std::string& key,
                             const std::function<void(const std::filesystem::path&)>& make);

}  // namespace kvx::support
