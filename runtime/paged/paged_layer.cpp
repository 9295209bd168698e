#include "runtime/paged/paged_layer.h"

#include <algorithm>
#include <bit>

#include "runtime/device/tensors.h"
#include "runtime/error.h"
#include "runtime/paged/pool_tensors.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kUsualContext = 8192;
constexpr std::uint32_t kReadBlocksPerUnit = 4;

const kvx_abi_layer_class& pagedClassOf(const Library& library, std::uint32_t layer) {
  if (!library.abi().paged) {
    fail(KVX_INCOMPATIBLE, "library ", library.abi().name,
         " is for kvx's own cache; the paged API needs one from kvx-gen --paged");
  }
  return library.classOf(layer);
}

ClassLayout checkedLayout(const Library& library, const kvx_paged_options& options) {
  const kvx_abi_layer_class& abi = pagedClassOf(library, options.layer);
  const auto check = [](const char* name, std::uint32_t value, std::uint32_t least,
                        std::uint32_t most) {
    require(value >= least && value <= most, name, " is ", value, ", not ", least, " to ", most);
  };
  check("kv_heads", options.kv_heads, 0, 1 << 10);
  check("max_requests", options.max_requests, 1, 1 << 16);
  check("max_rows", options.max_rows, 1, 1 << 22);
  check("max_draft", options.max_draft, 0, 1 << 10);
  check("has_null_block", options.has_null_block, 0, 1);
  require(options.reserved == 0, "options sets a field that kvx ", KVX_VERSION, " does not know");
  check("blocks", options.blocks, 0, (1 << 16) - 1);
  return {.abi = abi,
          .layers = 1,
          .kvHeads = options.kv_heads ? options.kv_heads : abi.kv_heads,
          .maxDrop = options.max_draft};
}

}  // namespace

kvx_paged_layout describePool(const Library& library, std::uint32_t layer) {
  const UnitLayout unit(pagedClassOf(library, layer));
  return {.layer_class = library.abi().class_of_layer[layer],
          .unit_tokens = unit.tokens,
          .unit_bytes = unit.bytes,
          .tail_tokens = unit.tailTokens,
          .tail_row_bytes = unit.rowBytes,
          .tail_slides = unit.tailSlides ? 1U : 0U};
}

PagedLayer::PagedLayer(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
                       const kvx_paged_options& options)
    : library_(std::move(library)),
      device_(std::move(device)),
      class_(describePool(*library_, options.layer).layer_class),
      layout_(checkedLayout(*library_, options)),
      maxRequests_(options.max_requests),
      maxRows_(options.max_rows),
      nullBlock_(options.has_null_block ? 0 : -1),
      isForced_(options.schedule != nullptr),
      steps_(load(KVX_ABI_STEP, options)),
      write_(load(KVX_ABI_APPEND, options).front()),
      plan_(load(KVX_ABI_PLAN, options).front()),
      read_(load(KVX_ABI_READ, options).front()),
      workspace_(workspaceLimits()) {}

std::vector<PagedLayer::Launch> PagedLayer::load(std::uint32_t role,
                                                 const kvx_paged_options& options) const {
  std::vector<const kvx_abi_kernel*> kernels = library_->kernelsFor(driver(), role, class_);
  if (role != KVX_ABI_STEP) kernels.resize(1);
  if (role == KVX_ABI_STEP && options.schedule) kernels = {findSchedule(kernels, options.schedule)};
  const DeviceProperties& properties = driver().properties();
  std::vector<Launch> launches;
  for (const kvx_abi_kernel* kernel : kernels) {
    const std::uint32_t perUnit =
        role == KVX_ABI_READ ? kReadBlocksPerUnit : kernel->blocks_per_unit;
    const std::uint32_t grid = options.blocks ? options.blocks : properties.computeUnits * perUnit;
    launches.push_back(
        {kernel, &device_->kernel(*library_, *kernel), std::min(grid, properties.maxBlocks)});
  }
  return launches;
}

// However the rows are divided among the requests.
std::uint64_t PagedLayer::jobsOf(const kvx_abi_kernel& kernel, std::uint32_t requests,
                                 std::uint64_t rows) const {
  const std::uint64_t ofHead =
      kernel.role == KVX_ABI_STEP
          ? rows * layout_.headRatio() / kernel.queries + requests
          : rows / kFlushPartTokens + std::uint64_t{requests} * kPartsOfFewTokens;
  return ofHead * layout_.kvHeads;
}

std::uint32_t PagedLayer::widest() const {
  const auto queries = [](const Launch& launch) { return launch.abi->queries; };
  return std::ranges::max_element(steps_, {}, queries) - steps_.begin();
}

// The lists have room for decode steps with any kernel, and for any batch with the widest.
Workspace::Limits PagedLayer::workspaceLimits() const {
  const std::uint64_t decodeRows =
      std::min<std::uint64_t>(maxRows_, std::uint64_t{maxRequests_} * (layout_.maxDrop + 1));
  std::uint64_t jobs = jobsOf(*steps_[widest()].abi, maxRequests_, maxRows_);
  Workspace::Limits limits{
      .requests = maxRequests_, .kvHeads = layout_.kvHeads, .grid = write_.grid};
  for (const Launch& step : steps_) {
    jobs = std::max(jobs, jobsOf(*step.abi, maxRequests_, decodeRows));
    limits.grid = std::max(limits.grid, step.grid);
    limits.partialBytes =
        std::max(limits.partialBytes, std::uint64_t{step.grid} * step.abi->partial_bytes);
  }
  const std::uint64_t writes = jobsOf(*write_.abi, maxRequests_, maxRows_);
  require(std::max(jobs, writes) <= kMaxItems / 4, "max_requests and max_rows allow more than ",
          kMaxItems / 4, " pieces of work in a step");
  limits.jobs = {static_cast<std::uint32_t>(writes), static_cast<std::uint32_t>(jobs),
                 static_cast<std::uint32_t>(jobs)};
  return limits;
}

ScheduleChoice PagedLayer::choose(std::uint32_t requests, SequenceWork each,
                                  std::uint64_t rows) const {
  if (isForced_) return {.tuning = KVX_TUNING_FORCED};
  std::vector<const kvx_abi_kernel*> kernels(steps_.size());
  std::ranges::transform(steps_, kernels.begin(), &Launch::abi);
  const std::vector work(std::clamp<std::uint64_t>(rows / each.tokens, 1, requests), each);
  const ScheduleChoice choice =
      chooseSchedule(library_->tuning(), driver().properties(), layout_, kernels, work);
  const bool fits = jobsOf(*kernels[choice.index], requests, rows) <= workspace_.mostJobs[kSteps];
  return fits ? choice : ScheduleChoice{.index = widest()};
}

void PagedLayer::launchPlan(List list, const Launch& launch, kvx_abi_plan_args arguments,
                            Address workspace, kvx_stream stream) const {
  const kvx_abi_kernel& kernel = *launch.abi;
  const PieceCosts costs = pieceCosts(kernel.blocks_per_unit);
  arguments.items = workspace + workspace_.items.at(list);
  arguments.scratch = workspace + workspace_.scratch;
  arguments.counters = workspace + workspace_.counters;
  arguments.arrivals = workspace + workspace_.arrivals;
  arguments.partials = workspace + workspace_.partials;
  arguments.constants = workspace + workspace_.constants;
  arguments.kv_heads = layout_.kvHeads;
  arguments.grid = launch.grid;
  arguments.most_jobs = workspace_.mostJobs.at(list);
  arguments.work = list == kWrites ? KVX_ABI_ITEM_FLUSH : KVX_ABI_ITEM_ATTEND;
  arguments.queries = list == kWrites ? kFlushPartTokens : kernel.queries;
  arguments.partial_bytes = kernel.partial_bytes;
  arguments.most_pieces = kernel.shares_merge ? KVX_ABI_MOST_PIECES : kMostPiecesForOneBlock;
  arguments.page_cost = std::max(layout_.abi.page_bytes, kernel.page_work);
  arguments.piece_cost = costs.piece;
  arguments.tail_cost = costs.tail;
  arguments.smallest_piece = kSmallestPiece;
  arguments.window = layout_.abi.window ? layout_.abi.window : KVX_ABI_NO_WINDOW;
  arguments.scale = layout_.abi.scale;
  arguments.softcap = layout_.abi.softcap;
  driver().launch(*plan_.kernel, 1, arguments, stream, plan_.abi->argument_bytes);
}

kvx_paged_work PagedLayer::plan(const kvx_paged_batch& batch, kvx_stream stream) const {
  require(batch.reserved == 0, "batch sets a field that kvx ", KVX_VERSION, " does not know");
  const TensorView lengths = checkTensor(batch.seq_lens, {"seq_lens", {kInt32}, {kRows}}, driver());
  const std::uint32_t requests = lengths.rows;
  require(requests <= maxRequests_, "the batch has ", requests, " requests, and max_requests is ",
          maxRequests_);
  require(batch.rows <= maxRows_, "the batch has ", batch.rows, " rows, and max_rows is ",
          maxRows_);
  const TensorView starts =
      checkTensor(batch.query_start, {"query_start", {kInt32}, {kRows}}, driver());
  require(starts.rows == requests + 1, "query_start has ", starts.rows,
          " rows, but needs one more than the ", requests, " of seq_lens");
  const TensorView workspace = checkTensor(
      batch.workspace,
      {.name = "workspace", .types = {kBytes}, .axes = {{"byte"}}, .alignment = 16}, driver());
  require(workspace.rows >= workspace_.bytes, "workspace has ", workspace.rows,
          " bytes, but needs ", workspace_.bytes);

  // In a wide query tile a decode step would waste most of the tile's work.
  const std::uint32_t some = std::max(requests, 1U);
  const std::uint32_t context = batch.context ? batch.context : kUsualContext;
  const std::uint32_t longest = std::max({batch.longest_step, divideUp(batch.rows, some), 1U});
  const ScheduleChoice ofAll = choose(some, {context, longest}, batch.rows);
  const std::uint32_t brief = layout_.maxDrop + 1;
  const bool isMixed = longest > brief && std::uint64_t{some} * longest > batch.rows && some > 1;
  const ScheduleChoice ofBrief =
      isMixed ? choose(some, {context, brief}, std::min(some * brief, batch.rows)) : ofAll;
  const bool areApart = ofBrief.index != ofAll.index;
  const Planned planned{this,
                        workspace.address,
                        requests,
                        batch.rows,
                        static_cast<std::uint32_t>(ofBrief.index),
                        areApart ? static_cast<std::uint32_t>(ofAll.index) : kNoKernel};

  kvx_abi_plan_args arguments{.query_start = starts.address,
                              .seq_lens = lengths.address,
                              .requests = requests,
                              .rows = batch.rows,
                              .fewest_tokens = 1,
                              .most_tokens = batch.rows};
  launchPlan(kWrites, write_, arguments, workspace.address, stream);
  if (areApart) {
    arguments.fewest_tokens = brief + 1;
    launchPlan(kLongSteps, steps_[planned.longStep], arguments, workspace.address, stream);
    arguments.fewest_tokens = 1;
    arguments.most_tokens = brief;
  }
  launchPlan(kSteps, steps_[planned.step], arguments, workspace.address, stream);

  kvx_paged_work work{.schedule = steps_[planned.step].abi->schedule,
                      .long_schedule = areApart ? steps_[planned.longStep].abi->schedule : nullptr,
                      .tuning = ofBrief.tuning};
  std::ranges::copy(std::bit_cast<std::array<std::uint64_t, 4>>(planned), work.internal);
  return work;
}

void PagedLayer::run(Action action, const kvx_paged_work& work, const kvx_paged_pool& pool,
                     const kvx_step& step, kvx_stream stream, bool onlyAttends) const {
  const auto planned = std::bit_cast<Planned>(std::to_array(work.internal));
  require(planned.owner == this, "work is not from a plan of this kvx_paged");
  require(describePool(*library_, step.layer).layer_class == class_, "layer ", step.layer,
          " is of another class than this kvx_paged");
  kvx_abi_paged_step_args arguments{
      checkStep(action, step, layout_, library_->dtype(), planned.rows, driver()).arguments,
      checkPool(pool, layout_, planned.requests, driver()), nullBlock_};
  arguments.step.constants = planned.workspace + workspace_.constants;
  if (onlyAttends) arguments.step.flags |= KVX_ABI_ONLY_ATTENDS;
  const auto launch = [&](List list, const Launch& chosen) {
    arguments.step.items = planned.workspace + workspace_.items.at(list);
    driver().launch(*chosen.kernel, chosen.grid, arguments, stream, chosen.abi->argument_bytes);
  };
  if (action == Action::Append) return launch(kWrites, write_);
  launch(kSteps, steps_.at(planned.step));
  if (planned.longStep != kNoKernel) launch(kLongSteps, steps_.at(planned.longStep));
}

void PagedLayer::read(const kvx_paged_pool& pool, const kvx_paged_range& range,
                      kvx_stream stream) const {
  require(range.reserved == 0, "range sets a field that kvx ", KVX_VERSION, " does not know");
  require(range.request < maxRequests_, "request is ", range.request, ", and max_requests is ",
          maxRequests_);
  kvx_abi_paged_read_args arguments{.pool = checkPool(pool, layout_, range.request + 1, driver()),
                                    .request = range.request,
                                    .length = range.length,
                                    .first = range.first};
  require(range.first <= range.length && range.length <= INT32_MAX, "first is ", range.first,
          " and length is ", range.length, ", but they must be in order, and at most ", INT32_MAX);
  std::optional<std::uint32_t> rows;
  const auto add = [&](const DLTensor* tensor, const char* name, int side) -> Address {
    if (!tensor) return 0;
    const TensorView view = checkTensor(
        tensor,
        {.name = name,
         .types = {kFloat32},
         .axes = {{"head", layout_.kvHeads}, kRows, {"channel", layout_.abi.tensors[side].dim}},
         .contiguous = true},
        driver());
    require(view.rows == rows.value_or(view.rows), name, " has ", view.rows, " rows, but keys has ",
            rows.value_or(0));
    rows = view.rows;
    return view.address;
  };
  arguments.keys = add(range.keys, "keys", KVX_ABI_KEYS);
  arguments.values = add(range.values, "values", KVX_ABI_VALUES);
  arguments.rows = rows.value_or(0);
  const auto nextHead = [&](Address& address, int side) {
    if (address) address += sizeof(float) * arguments.rows * layout_.abi.tensors[side].dim;
  };
  for (; arguments.kv_head < layout_.kvHeads && arguments.rows > 0; ++arguments.kv_head) {
    driver().launch(*read_.kernel, std::min(read_.grid, arguments.rows), arguments, stream,
                    read_.abi->argument_bytes);
    nextHead(arguments.keys, KVX_ABI_KEYS);
    nextHead(arguments.values, KVX_ABI_VALUES);
  }
}

}  // namespace kvx::runtime
