// What a kernel knows before it looks at any cache: its arguments, and the item at hand.
#pragma once

#include "codegen/kernels/records.h"
#include "codegen/kernels/team.h"
#include "codegen/kernels/visibility.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

// What stays the same for all of a kernel's items.
struct KernelContext {
  const LayerSpec& layer;
  const PageLayout& layout;
  const Inputs& arguments;
  const Team& team;
};

// One item. Make a new one for each phase of a kernel, so that its fields hold no registers in
// between.
struct Work : KernelContext {
  Work(const KernelContext& context, Address records)
      : KernelContext(context),
        records(records),
        item(records),
        constants(records + kConstantsByte) {}

  [[nodiscard]] Visibility visibility() const { return {layer, constants.window}; }

  Address records;  // where stageRecords has put them
  Item item;
  Constants constants;
};

}  // namespace kvx::ir
