// Pools, the edits that reach device memory, and page tables.
#include "runtime/memory/pool.h"

#include <numeric>
#include <set>

#include "runtime/cache/page_table.h"
#include "runtime/error.h"
#include "runtime/memory/heap_source.h"
#include "tests/runtime/expectations.h"
#include "tests/runtime/host_driver.h"

namespace kvx::runtime {
namespace {

class Pools : public testing::Test {
 protected:
  static constexpr std::size_t kBlock = 48;
  static constexpr std::size_t kLimit = 1000 * kBlock;

  kvx_status reserve(Pool& from, std::uint64_t blocks, bool deviceIsIdle = false) {
    return guarded([&] { heap.reserve({{&from, blocks}}, deviceIsIdle); });
  }
  std::vector<Allocation> take(std::size_t count) {
    std::vector<Allocation> blocks(count);
    for (Allocation& block : blocks) block = pool.take();
    return blocks;
  }

  HostDriver driver;
  Heap heap{heapSourceFor(driver, {.max_bytes = kLimit, .slab_bytes = 100 * kBlock})};
  Pool& pool = heap.pool(Use::Pages, kBlock);
};

TEST_F(Pools, BlocksAreAlignedAndApartUpToTheVeryLimit) {
  const std::vector<Allocation> blocks = take(1000);
  std::set<Address> addresses;
  for (const Allocation& block : blocks) addresses.insert(block.address());
  ASSERT_EQ(addresses.size(), 1000);
  Address end = 0;
  for (const Address address : addresses) {
    EXPECT_GE(address, end);
    EXPECT_EQ(address % 16, 0);
    EXPECT_EQ(driver.pointerProblem(address, kBlock), "");
    end = address + kBlock;
  }
  EXPECT_GE(driver.allocations(), 10);
  EXPECT_TRUE(fails(reserve(pool, 1), KVX_OUT_OF_MEMORY, "max_bytes is 48000"));
}

TEST_F(Pools, ABlockReturnsWithItsLastReference) {
  Allocation first = pool.take();
  const Address address = first.address();
  Allocation second = first;
  EXPECT_TRUE(first.shared());
  first = {};
  EXPECT_FALSE(second.shared());
  EXPECT_EQ(heap.usage(Use::Pages).allocations, 1);
  second = {};
  EXPECT_EQ(heap.usage(Use::Pages).allocations, 0);
  EXPECT_EQ(pool.take().address(), address);
}

TEST_F(Pools, ReservedBlocksNeedNoAllocation) {
  ASSERT_TRUE(succeeds(reserve(pool, 450)));
  driver.allocationsLeft = 0;
  EXPECT_NO_THROW(take(450));
}

TEST_F(Pools, EmptySlabsGoToAnotherPoolOnlyWhenTheDeviceIsIdle) {
  const Allocation kept = take(1000).front();
  Pool& records = heap.pool(Use::Records, 10 * kBlock);
  EXPECT_TRUE(fails(reserve(records, 90), KVX_OUT_OF_MEMORY, "48 are in use, in slabs of 48000"));
  EXPECT_TRUE(succeeds(reserve(records, 90, /*deviceIsIdle=*/true)));
  EXPECT_EQ(driver.pointerProblem(kept.address(), kBlock), "");
}

TEST_F(Pools, ASlabThatIsRefusedIsAskedForInSmallerParts) {
  HeapSource source = heapSourceFor(driver, {});
  source.allocate = [&](std::size_t bytes, Memory memory) {
    if (bytes > 10 * kBlock) fail(KVX_OUT_OF_MEMORY, "too large");
    return driver.allocate(bytes, memory);
  };
  Heap picky(source);
  picky.reserve({{&picky.pool(Use::Pages, kBlock), 100}}, false);
  EXPECT_GE(picky.usage(Use::Pages).slabBytes, 100 * kBlock);
}

class Tables : public testing::Test {
 protected:
  void write(PageTable& table, PageRange pages, std::uint32_t firstNeeded = 0) {
    const std::uint64_t expected = pagesHeld() + table.pagesWanted({pages, firstNeeded});
    Edits edits(staging);
    PageTable::Update update = table.prepare({pages, firstNeeded}, edits);
    EXPECT_EQ(pagesHeld(), expected);
    edits.submit(nullptr);
    table.apply(std::move(update));
  }
  // On the device, in the last stream.
  Address entry(const PageTable& table, std::uint32_t page) {
    driver.waitForAllStreams();
    const std::uint32_t mask = table.mask({});
    return driver.at<Address>(table.address(1, {}) + (2 * (mask + 1) + (page & mask)) * 8);
  }
  std::uint64_t pagesHeld() { return heap.usage(Use::Pages).allocations; }

  static constexpr int kStreams = 6;
  const ClassLayout layout{.abi = {.page_bytes = 64}, .layers = 3, .kvHeads = 2};
  HostDriver driver;
  const std::unique_ptr<Kernel> copy = driver.load({.role = KVX_ABI_COPY});
  Heap heap{heapSourceFor(driver, {})};
  Staging staging{driver, *copy};
  PageTable table{layout, heap};
};

TEST_F(Tables, StagingIsBoundedHoweverFarTheDeviceFallsBehind) {
  constexpr std::uint32_t kBatches = 1000;
  std::vector<std::uint32_t> words(16 << 10);
  const auto buffer = driver.allocate(words.size() * 4 + kBatches * 4, Memory::Device);
  const Address log = buffer->address() + words.size() * 4;
  for (std::uint32_t batch = 0; batch < kBatches; ++batch) {
    Edits edits(staging);
    edits.write(buffer->address(), std::span(words));
    edits.write(log + 4 * batch, std::span(&batch, 1));
    edits.submit(nullptr);
  }
  EXPECT_LE((driver.allocations() - 1) * driver.properties().maxSlabBytes, 16 << 20);
  driver.waitForAllStreams();
  for (std::uint32_t batch = 0; batch < kBatches; ++batch) {
    ASSERT_EQ(driver.at<std::uint32_t>(log + 4 * batch), batch);
  }
}

TEST_F(Tables, EditsWaitInStagingUntilTheDeviceHasReadThem) {
  std::vector<std::uint32_t> words(50000);
  const std::size_t bytes = words.size() * 4;
  const auto buffer = driver.allocate(2 * bytes, Memory::Device);
  const auto send = [&](std::size_t half) {
    std::iota(words.begin(), words.end(), half * words.size());
    Edits edits(staging);
    edits.write(buffer->address() + half * bytes, std::span(words));
    edits.submit(nullptr);
  };
  send(0);
  send(1);
  driver.waitForAllStreams();
  for (std::uint32_t i = 0; i < 2 * words.size(); ++i) {
    ASSERT_EQ(driver.at<std::uint32_t>(buffer->address() + 4 * i), i);
  }
  const std::size_t allocations = driver.allocations();
  send(0);
  EXPECT_EQ(driver.allocations(), allocations);
}

TEST_F(Tables, GrowingKeepsPagesWhereTheyAre) {
  write(table, {0, 3});
  const Address page = entry(table, 2);
  EXPECT_NE(page, 0);
  EXPECT_EQ(entry(table, 3), 0);
  write(table, {2, 100});
  EXPECT_EQ(entry(table, 2), page);
  EXPECT_NE(entry(table, 99), 0);
  EXPECT_EQ(pagesHeld(), 100 * kStreams);
}

TEST_F(Tables, OnlyASharedPageThatIsWrittenIsCopied) {
  write(table, {0, 3});
  const Address shared = entry(table, 2);
  driver.at<int>(shared) = 42;
  Edits edits(staging);
  PageTable child = table.fork(edits);
  edits.submit(nullptr);
  write(child, {2, 3});
  EXPECT_EQ(entry(child, 1), entry(table, 1));
  EXPECT_NE(entry(child, 2), shared);
  EXPECT_EQ(driver.at<int>(entry(child, 2)), 42);
  write(table, {2, 3});
  EXPECT_EQ(entry(table, 2), shared);
}

TEST_F(Tables, AWindowWrapsAroundASmallTable) {
  for (std::uint32_t page = 0; page < 100; ++page) {
    write(table, {page, page + 1});
    if (page >= 3) table.releaseBelow(page - 3);
  }
  EXPECT_EQ(table.mask({}), 7);
  EXPECT_EQ(pagesHeld(), 4 * kStreams);
  write(table, {100, 101});
  EXPECT_EQ(entry(table, 95), 0);
}

TEST_F(Tables, PagesThatAWindowSkipsAreNeverTaken) {
  write(table, {0, 100}, 97);
  EXPECT_EQ(pagesHeld(), 3 * kStreams);
  for (std::uint32_t page = 0; page < 100; ++page) EXPECT_EQ(entry(table, page) != 0, page >= 97);
}

}  // namespace
}  // namespace kvx::runtime
