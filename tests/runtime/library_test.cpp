// Loading generated libraries, and what is said of files that are not one.
#include <sys/stat.h>

#include "runtime/api/internal.h"
#include "tests/runtime/expectations.h"
#include "tests/support/process.h"

namespace kvx::runtime {
namespace {

namespace fs = std::filesystem;

class Loading : public testing::Test {
 protected:
  ~Loading() override {
    for (kvx_library* library : libraries) kvx_library_release(library);
  }

  static fs::path built(const std::string& variant) {
    return fs::path(KVX_TEST_LIBRARIES) / variant / "libkvx_stamps.so";
  }
  kvx_status load(const fs::path& path) {
    return kvx_library_load(path.c_str(), nullptr, &libraries.emplace_back());
  }
  kvx_library_info info(std::size_t index) {
    kvx_library_info info{sizeof info};
    EXPECT_TRUE(succeeds(kvx_library_get_info(libraries[index], &info)));
    return info;
  }

  std::vector<kvx_library*> libraries;
  ScratchFolder folder;
  const fs::path file = folder.path / "libkvx_mine.so";
};

TEST_F(Loading, AFolderOrTheFileInIt) {
  ASSERT_TRUE(succeeds(load(built("good"))));
  ASSERT_TRUE(succeeds(load(built("good").parent_path())));
  EXPECT_STREQ(info(0).name, "stamps");
  EXPECT_STREQ(info(1).targets, "host");
  EXPECT_EQ(info(1).warning, nullptr);
  EXPECT_EQ(info(1).layers, 3);
  kvx_layer_info layer{sizeof layer};
  ASSERT_TRUE(succeeds(kvx_library_get_layer_info(libraries[0], 1, &layer)));
  EXPECT_EQ(layer.sliding_window, 40);
  EXPECT_TRUE(refused(kvx_library_get_layer_info(libraries[0], 3, &layer), "layers 0 to 2"));
}

TEST_F(Loading, MissingAndAmbiguousPaths) {
  EXPECT_TRUE(fails(load(file), KVX_NOT_FOUND, file.string()));
  EXPECT_EQ(libraries.back(), nullptr);
  EXPECT_TRUE(fails(load(folder.path), KVX_NOT_FOUND, "holds no libkvx_*.so"));
  fs::copy(built("good"), file);
  fs::copy(built("good"), folder.path);
  EXPECT_TRUE(refused(load(folder.path), "several libraries (libkvx_mine.so, libkvx_stamps.so)"));
}

TEST_F(Loading, FilesThatAreNotLibraries) {
  for (const std::string& text : {std::string(), std::string(4096, 'x')}) {
    support::writeFile(file, text);
    EXPECT_TRUE(refused(load(file), file.string() + " is not a library"));
  }
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_TRUE(refused(load(file), "is not a library"));
}

TEST_F(Loading, ALibraryCutShortAnywhere) {
  const std::string whole = support::readFile(built("good"));
  for (std::size_t bytes = 64; bytes < whole.size(); bytes += 97) {
    support::writeFile(file, whole.substr(0, bytes));
    ASSERT_TRUE(refused(load(file), "is truncated")) << bytes;
  }
}

TEST_F(Loading, LibrariesOfAnotherKind) {
  EXPECT_TRUE(fails(load(built("future")), KVX_INCOMPATIBLE,
                    concat("ABI version 999, but this runtime reads version ", KVX_ABI_VERSION)));
  EXPECT_TRUE(fails(load(built("foreign")), KVX_INCOMPATIBLE, "not a library that kvx-gen wrote"));
  EXPECT_TRUE(fails(load(built("invalid")), KVX_INCOMPATIBLE, "invalid description of its layers"));
}

TEST_F(Loading, AnEarlierVersionIsToldHowToUpgrade) {
  const fs::path spaced = folder.path / "my library";
  fs::create_directory(spaced);
  fs::copy(built("earlier"), spaced);
  EXPECT_TRUE(fails(load(spaced), KVX_INCOMPATIBLE, "kvx-gen --upgrade '" + spaced.string() + "'"));
}

TEST_F(Loading, StructsOfOtherSizes) {
  static_assert(offsetof(kvx_abi_library, policy) == 64);
  ASSERT_TRUE(succeeds(load(built("shorter"))));
  EXPECT_EQ(info(0).policy, nullptr);
  EXPECT_TRUE(fails(load(built("later_field")), KVX_INCOMPATIBLE, "needs a later runtime"));
}

TEST_F(Loading, ALibraryReplacedWhileTheOldOneIsLoaded) {
  fs::copy(built("good"), file);
  ASSERT_TRUE(succeeds(load(file)));
  fs::copy(built("renamed"), folder.path / "draft");
  fs::rename(folder.path / "draft", file);
  ASSERT_TRUE(succeeds(load(file)));
  support::writeFile(file, support::readFile(built("good")));  // in place
  ASSERT_TRUE(succeeds(load(file)));
  support::writeFile(file, "");
  EXPECT_STREQ(info(0).name, "stamps");
  EXPECT_STREQ(info(1).name, "renamed");
  EXPECT_STREQ(info(2).name, "stamps");
}

}  // namespace
}  // namespace kvx::runtime
