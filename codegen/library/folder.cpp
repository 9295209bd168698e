#include "codegen/library/folder.h"

#include <fcntl.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "abi/tuning_db.h"
#include "codegen/failure.h"
#include "support/interruption.h"
#include "support/json_tree.h"

namespace kvx {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

std::string lastError() { return std::generic_category().message(errno); }

// Calls `visit` with the relative path of every entry, entering only the folders of `generated`.
void visitEntries(const fs::path& root, const Names& generated,
                  llvm::function_ref<void(const fs::path&)> visit, const fs::path& inner = {}) {
  const std::vector<fs::directory_entry> entries(fs::directory_iterator(root / inner), {});
  for (const fs::directory_entry& entry : entries) {
    const fs::path name = inner / entry.path().filename();
    const std::string prefix = name.string() + "/";
    const auto next = generated.lower_bound(prefix);
    if (next != generated.end() && next->starts_with(prefix) &&
        fs::is_directory(entry.symlink_status())) {
      visitEntries(root, generated, visit, name);
    } else {
      visit(name);
    }
  }
}

// Null if there is none that can be read.
nlohmann::json manifestIn(const fs::path& folder) {
  try {
    return std::move(JsonTree(readJsonText(folder / kManifestName, kMaxManifestBytes)).root());
  } catch (const std::runtime_error&) {
    return nullptr;
  }
}

// What an earlier run wrote there.
llvm::Expected<Names> generatedFiles(const fs::path& folder) {
  if (!fs::exists(folder)) return Names();
  if (!fs::is_directory(folder)) return failure("-o {0}: is not a folder", folder.string());
  if (fs::is_empty(folder)) return Names();
  nlohmann::json manifest = manifestIn(folder);
  if (!manifest.is_object() || manifest["generator"] != kGeneratorName) {
    return failure("-o {0}: is not empty and has no {1} from kvx-gen; choose a new or empty folder",
                   folder.string(), kManifestName);
  }
  if (manifest["version"] != kManifestVersion) {
    return failure("-o {0}: its {1} is not of version {2}; choose a new or empty folder",
                   folder.string(), kManifestName, kManifestVersion);
  }
  Names names = {kManifestName};
  for (const nlohmann::json& name : manifest["files"]) {
    if (name.is_string()) names.insert(name.get<std::string>());
  }
  return names;
}

class Replacement {
 public:
  Replacement(fs::path folder, const FolderContents& files, Names old)
      : folder_(std::move(folder)), files_(files), old_(std::move(old)), generated_(old_) {
    for (const std::string& name : llvm::make_first_range(files)) generated_.insert(name);
  }

  llvm::Error run() {
    if (!fs::exists(folder_)) return create();
    for (const std::string& name : llvm::make_first_range(files_)) {
      const bool mine = old_.contains(name) || name == kTuningFileName;
      const auto status = fs::symlink_status(folder_ / name);
      if (fs::exists(status) && (!mine || fs::is_directory(status))) {
        return failure("{0} is in the way, and kvx-gen did not write it",
                       (folder_ / name).string());
      }
    }
    auto swapped = swap();
    if (!swapped) return swapped.takeError();
    return *swapped ? llvm::Error::success() : replaceEachFile();
  }

 private:
  [[nodiscard]] bool isUsers(const fs::path& root, const fs::path& name) const {
    return !generated_.contains(name) || fs::is_directory(fs::symlink_status(root / name));
  }

  llvm::Error create() {
    auto scratch = ScratchFolder::create(folder_.parent_path());
    if (!scratch) return scratch.takeError();
    if (llvm::Error error = writeFiles(scratch->path() / "new", files_)) return error;
    fs::rename(scratch->path() / "new", folder_);
    return llvm::Error::success();
  }

  // False if the folder cannot move.
  llvm::Expected<bool> swap() {
    std::error_code ignored;
    if ((fs::current_path(ignored) / "").string().starts_with((folder_ / "").string()))
      return false;
    auto scratch = llvm::expectedToOptional(ScratchFolder::create(folder_.parent_path()));
    if (!scratch) return false;
    const fs::path other = scratch->path() / "other";
    if (llvm::Error error = writeFiles(other, files_)) return error;
    fs::permissions(other, fs::status(folder_).permissions());
    // Links keep the user's files, the tuning database above all, from being absent for a moment.
    visitEntries(folder_, generated_, [&](const fs::path& name) {
      if (isUsers(folder_, name)) fs::create_hard_link(folder_ / name, other / name, ignored);
    });
    if (renameat2(AT_FDCWD, other.c_str(), AT_FDCWD, folder_.c_str(), RENAME_EXCHANGE) != 0) {
      return false;
    }
    try {
      visitEntries(other, generated_, [&](const fs::path& name) {
        if (isUsers(other, name)) fs::rename(other / name, folder_ / name);
      });
    } catch (const fs::filesystem_error& error) {
      scratch->keep();
      return failure("the library is written, but some of your files are now in {0}: {1}",
                     other.string(), error.code().message());
    }
    return true;
  }

  llvm::Error replaceEachFile() {
    auto scratch = ScratchFolder::create(folder_);
    if (!scratch) return scratch.takeError();
    if (llvm::Error error = writeFiles(scratch->path(), files_)) return error;
    const auto move = [&](const fs::path& name) {
      fs::create_directories((folder_ / name).parent_path());
      fs::rename(scratch->path() / name, folder_ / name);
    };
    for (const std::string& name : llvm::make_first_range(files_)) {
      if (name != kManifestName) move(name);
    }
    visitEntries(folder_, generated_, [&](const fs::path& name) {
      if (!isUsers(folder_, name) && !files_.contains(name)) fs::remove(folder_ / name);
    });
    move(kManifestName);
    return llvm::Error::success();
  }

  fs::path folder_;
  const FolderContents& files_;
  Names old_;
  Names generated_;  // before or now
};

llvm::Error reportingFileErrors(const fs::path& folder, llvm::function_ref<llvm::Error()> work) {
  try {
    return work();
  } catch (const fs::filesystem_error& error) {
    return failure("-o {0}: {1}", folder.string(), error.code().message());
  }
}

}  // namespace

llvm::Expected<ScratchFolder> ScratchFolder::create(const fs::path& parent) {
  std::string path = parent / ".kvx-gen-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) {
    return failure("cannot write in {0}: {1}", parent.string(), lastError());
  }
  return ScratchFolder(path);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

llvm::Error writeFiles(const fs::path& folder, const FolderContents& files) {
  for (const auto& [name, bytes] : files) {
    std::error_code ignored;
    fs::create_directories((folder / name).parent_path(), ignored);
    std::ofstream file(folder / name, std::ios::binary);
    file << bytes;
    file.close();
    if (!file) return failure("cannot write {0}: {1}", (folder / name).string(), lastError());
  }
  return llvm::Error::success();
}

llvm::Error checkReplaceable(const fs::path& folder) {
  return reportingFileErrors(folder, [&] { return generatedFiles(folder).takeError(); });
}

llvm::Error replaceFolder(const fs::path& folder, const FolderContents& files) {
  return reportingFileErrors(folder, [&]() -> llvm::Error {
    fs::path real = fs::weakly_canonical(fs::absolute(folder));
    if (!real.has_filename()) real = real.parent_path();
    fs::create_directories(real.parent_path());
    // Two runs with one folder take turns. The lock is on the parent, which does not move.
    const int parent = open(real.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const auto unlock = llvm::make_scope_exit([&] { close(parent); });
    while (flock(parent, LOCK_EX) != 0 && errno == EINTR) checkInterruption();
    auto old = generatedFiles(real);
    if (!old) return old.takeError();
    return Replacement(real, files, std::move(*old)).run();
  });
}

}  // namespace kvx
