#include "tests/support/process.h"

#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <format>
#include <fstream>
#include <memory>
#include <system_error>

namespace kvx::support {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

File own(std::FILE* file, const std::string& what) {
  if (!file) throw std::system_error(errno, std::generic_category(), what);
  return File(file);
}

std::string contents(const File& file) {
  std::fseek(file.get(), 0, SEEK_END);
  std::string text(std::ftell(file.get()), '\0');
  std::fseek(file.get(), 0, SEEK_SET);
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  return text;
}

}  // namespace

Finished run(const std::vector<std::string>& command) {
  const File output = own(std::tmpfile(), "a temporary file");
  const File errors = own(std::tmpfile(), "a temporary file");
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(errors.get()), STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) throw std::system_error(error, std::generic_category(), "cannot run " + command[0]);

  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), contents(output),
          contents(errors)};
}

std::string readFile(const fs::path& path) {
  return contents(own(std::fopen(path.c_str(), "rbe"), path));
}

void writeFile(const fs::path& path, const std::string& text) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << text << std::flush)) throw std::runtime_error("cannot write " + path.string());
}

fs::path cached(const fs::path& folder, const std::string& key,
                const std::function<void(const fs::path&)>& make) {
  fs::path entry = folder / std::format("{:016x}", std::hash<std::string>{}(key));
  if (fs::exists(entry)) return entry;

  fs::create_directories(folder);
  const std::string lockPath = entry.string() + ".lock";
  const File lock = own(std::fopen(lockPath.c_str(), "we"), lockPath);
  TEMP_FAILURE_RETRY(flock(fileno(lock.get()), LOCK_EX));
  if (fs::exists(entry)) return entry;

  const fs::path draft = entry.string() + ".draft";
  fs::remove_all(draft);
  fs::create_directory(draft);
  make(draft);
  fs::rename(draft, entry);
  return entry;
}

}  // namespace kvx::support
