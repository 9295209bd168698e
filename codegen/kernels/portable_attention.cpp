// Attention by plain fused multiply-adds, with no subgroup operation. A lane takes one token of 32
// for the logits, and then every 32nd channel for the weighted sum.
#include "codegen/kernels/attention.h"
#include "codegen/kernels/codec.h"
#include "codegen/kernels/observation.h"

namespace kvx::ir {
namespace {

class PortableAttention : public Attention {
 public:
  PortableAttention(const Step& step, const Queries& queries, const SharedPlan& shared)
      : step_(step),
        queries_(queries),
        scratch_(scratchRows(step, shared)),
        owned_(roundUp(step.layout.values.paddedDim, kLanes) / kLanes),
        top_(queries.count, Var<F32>(kNoLogit)),
        sum_(queries.count, Var<F32>(0.0F)),
        output_(static_cast<std::size_t>(queries.count) * owned_, Var<F32>(0.0F)) {}

  [[nodiscard]] int unitTokens() const override { return step_.layout.tokens; }

  void attendUnit(const Unit& unit) override {
    const Address page = step_.stream.page(unit.first / unitTokens());
    attend(unit, page);
  }

  void switchToCodedValues() override {
    codedValues_ = true;
    const TensorLayout& values = step_.layout.values;
    if (!values.spec->rotation) return;
    eachOutput(
        [&](Var<F32>& sum, int query, I32 channel) { store(scratch_.at(query, channel), sum); });
    step_.team.syncLanes();
    rotateInPlace(values, step_.team, scratch_, queries_.count);
    eachOutput([&](Var<F32>& sum, int query, I32 channel) {
      sum = loadFloat(scratch_.at(query, unsorted(values, channel)));
    });
    step_.team.syncLanes();
  }

  void attendPages(PagePipeline& pipeline, const Step& step, const PageRange& range) override {
    pipeline.forEach(step.stream, range, [&](Address page, I32 before) {
      const I32 first = (range.first + before * range.stride) * unitTokens();
      attend({first, first, first + unitTokens(), true}, page);
    });
  }

  void writePartial(const Rows& partial) override {
    const TensorLayout& values = step_.layout.values;
    eachOutput([&](Var<F32>& sum, int query, I32 channel) {
      store(partial.at(query, unsorted(values, channel)), sum);
    });
    when(step_.team.lane == 0, [&] {
      for (int query = 0; query < queries_.count; ++query) {
        storeFloats(partial.at(query, values.paddedDim), {top_[query], sum_[query]});
      }
    });
  }

 private:
  void eachOutput(llvm::function_ref<void(Var<F32>&, int, I32)> body) {
    for (int i = 0; i < owned_; ++i) {
      const I32 channel = step_.team.lane + i * kLanes;
      when(channel < step_.layout.values.paddedDim, [&] {
        for (int query = 0; query < queries_.count; ++query) {
          body(output_[query * owned_ + i], query, channel);
        }
      });
    }
  }

  // Gives a function from a channel to its value in the slot.
  [[nodiscard]] auto reader(Side side, bool coded, Address page, I32 slot) const {
    const Address row = coded ? page : step_.exactRow(side, slot);
    const I32 token = slot % unitTokens();
    return [=, this](I32 channel) {
      const FloatType dtype = step_.layer.dtype;
      return coded ? decode(step_.layout[side], dtype, page, token, channel)
                   : loadNumber(dtype, row + channel * 2);
    };
  }

  void attend(const Unit& unit, Address page) {
    loop(unit.begin, unit.end, kLanes, [&](I32 first) {
      const I32 count = min(unit.end - first, kLanes);
      const std::vector<F32> logits = score(unit, page, first + min(step_.team.lane, count - 1));
      accumulate(page, first, count, weigh(logits, count));
    });
  }

  [[nodiscard]] std::vector<F32> score(const Unit& unit, Address page, I32 slot) const {
    const TensorLayout& keys = step_.layout.keys;
    std::vector<Var<F32>> dots(queries_.count, Var<F32>(0.0F));
    const auto multiply = [&](bool coded) {
      const auto keyAt = reader(kKeys, coded, page, slot);
      loop(0, keys.dim, 1, [&](I32 channel) {
        const F32 key = keyAt(channel);
        for (int query = 0; query < queries_.count; ++query) {
          const Address at = coded ? queries_.rotated.at(query, unsorted(keys, channel))
                                   : queries_.plain.at(query, channel);
          dots[query] = fma(loadFloat(at), key, dots[query]);
        }
      });
    };
    when(unit.codedKeys, [&] { multiply(true); }, [&] { multiply(false); });
    const Observer observer(step_);
    const I32 loaded = observer.load(slot);
    std::vector<F32> logits;
    for (int query = 0; query < queries_.count; ++query) {
      const Slots visible = Queries::visibleTo(step_, query);
      logits.push_back(
          select(within(slot, visible.begin, visible.end) & observer.sees(query, loaded),
                 capped(step_, dots[query] * logitFactor(step_)), kMasked));
    }
    observer.recordLogits([&](Observer::Recorder record) {
      for (int query = 0; query < queries_.count; ++query) record(query, slot, logits[query]);
    });
    return logits;
  }

  [[nodiscard]] Address weightsOf(I32 token) const {
    return scratch_.first + token * (4 * queries_.count);
  }

  // Leaves the tokens' weights in scratch, and gives the factors for what was summed before.
  std::vector<F32> weigh(const std::vector<F32>& logits, I32 count) {
    const Team& team = step_.team;
    storeFloats(weightsOf(team.lane), logits);
    team.syncLanes();
    const std::vector<F32> before(top_.begin(), top_.end());
    loop(0, count, 1, [&](I32 token) {
      const std::vector<F32> others = loadFloats(weightsOf(token), queries_.count);
      for (int query = 0; query < queries_.count; ++query) {
        top_[query] = max(top_[query], others[query]);
      }
    });
    team.syncLanes();
    std::vector<F32> weights;
    std::vector<F32> keep;
    for (int query = 0; query < queries_.count; ++query) {
      weights.push_back(exp2(max(logits[query] - top_[query], kNoLogit)));
      keep.push_back(exp2(max(before[query] - top_[query], kNoLogit)));
    }
    storeFloats(weightsOf(team.lane), weights);
    team.syncLanes();
    return keep;
  }

  // The tokens are summed on their own first, so that a long stream's sums round less often.
  void accumulate(Address page, I32 first, I32 count, const std::vector<F32>& keep) {
    std::vector<Var<F32>> sum(sum_.size(), Var<F32>(0.0F));
    std::vector<Var<F32>> output(output_.size(), Var<F32>(0.0F));
    loop(0, count, 1, [&](I32 token) {
      const std::vector<F32> weights = loadFloats(weightsOf(token), queries_.count);
      const auto valueAt = reader(kValues, codedValues_, page, first + token);
      for (int i = 0; i < owned_; ++i) {
        const F32 value = valueAt(min(step_.team.lane + i * kLanes, step_.layout.values.dim - 1));
        for (int query = 0; query < queries_.count; ++query) {
          output[query * owned_ + i] = fma(weights[query], value, output[query * owned_ + i]);
        }
      }
      for (int query = 0; query < queries_.count; ++query) sum[query] = sum[query] + weights[query];
    });
    for (int query = 0; query < queries_.count; ++query) {
      sum_[query] = fma(sum_[query], keep[query], sum[query]);
      for (int i = query * owned_; i < (query + 1) * owned_; ++i) {
        output_[i] = fma(output_[i], keep[query], output[i]);
      }
    }
    step_.team.syncLanes();
  }

  const Step& step_;
  const Queries& queries_;
  Rows scratch_;
  int owned_;  // channels a lane
  bool codedValues_ = false;
  std::vector<Var<F32>> top_, sum_, output_;
};

}  // namespace

std::unique_ptr<Attention> attendPortably(const Step& step, const Queries& queries,
                                          const SharedPlan& shared) {
  return std::make_unique<PortableAttention>(step, queries, shared);
}

}  // namespace kvx::ir
