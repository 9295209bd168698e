// The entry points of kvx_paged.h.
#include "runtime/api/objects.h"
#include "runtime/api/structs.h"
#include "runtime/paged/paged_layer.h"

using namespace kvx::runtime;  // NOLINT(google-build-using-namespace): the C API is global

struct kvx_paged : PagedLayer {
  using PagedLayer::PagedLayer;
  Origin origin;
};

namespace {

const PagedLayer& usableLayer(const kvx_paged* paged) {
  given(paged, "paged").origin.requireThisProcess("the kvx_paged was created");
  return *paged;
}

kvx_status runPaged(Action action, const kvx_paged* paged, const kvx_paged_work* work,
                    const kvx_paged_pool* pool, const kvx_step* step, kvx_stream stream,
                    bool onlyAttends = false) {
  return guarded([&] {
    usableLayer(paged).run(action, readStruct(work, "work"), readStruct(pool, "pool"),
                           readStruct(step, "step"), stream, onlyAttends);
  });
}

}  // namespace

kvx_status kvx_paged_get_layout(const kvx_library* library, uint32_t layer,
                                kvx_paged_layout* layout) {
  return guarded([&] {
    writeStruct(layout, "layout", describePool(*given(library, "library").library, layer));
  });
}

kvx_status kvx_paged_create(kvx_library* library, kvx_device* device,
                            const kvx_paged_options* options, kvx_paged** paged) {
  return guarded([&] {
    kvx_paged*& created = result(paged, "paged");
    created = new kvx_paged(given(library, "library").library, usableDevice(device),
                            readStruct(options, "options"));
  });
}

void kvx_paged_release(kvx_paged* paged) {
  if (paged && !paged->origin.isInherited()) delete paged;
}

size_t kvx_paged_workspace_bytes(const kvx_paged* paged) {
  return paged ? paged->workspaceBytes() : 0;
}

kvx_status kvx_paged_plan(const kvx_paged* paged, const kvx_paged_batch* batch, kvx_stream stream,
                          kvx_paged_work* work) {
  return guarded([&] {
    callersSize(work, "work");  // first, so that a refused call launches nothing
    writeStruct(work, "work", usableLayer(paged).plan(readStruct(batch, "batch"), stream));
  });
}

kvx_status kvx_paged_write(const kvx_paged* paged, const kvx_paged_work* work,
                           const kvx_paged_pool* pool, const kvx_step* step, kvx_stream stream) {
  return runPaged(Action::Append, paged, work, pool, step, stream);
}

kvx_status kvx_paged_attend(const kvx_paged* paged, const kvx_paged_work* work,
                            const kvx_paged_pool* pool, const kvx_step* step, kvx_stream stream) {
  return runPaged(Action::Step, paged, work, pool, step, stream);
}

kvx_status kvx_paged_attend_only(const kvx_paged* paged, const kvx_paged_work* work,
                                 const kvx_paged_pool* pool, const kvx_step* step,
                                 kvx_stream stream) {
  return runPaged(Action::Step, paged, work, pool, step, stream, /*onlyAttends=*/true);
}

kvx_status kvx_paged_read(const kvx_paged* paged, const kvx_paged_pool* pool,
                          const kvx_paged_range* range, kvx_stream stream) {
  return guarded([&] {
    usableLayer(paged).read(readStruct(pool, "pool"), readStruct(range, "range"), stream);
  });
}
