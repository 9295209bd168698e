#include "tools/gen/options.h"

#include <CLI/CLI.hpp>

#include "codegen/library/kernel_list.h"
#include "support/flags.h"
#include "support/numbers.h"

namespace kvx::gen {
namespace {

Workload parseWorkload(const std::string& text) {
  const auto [batch, context] = parseBatchAndContext(text, {.batch = 1 << 20, .context = 1 << 30});
  return {batch, context};
}

void declareModel(CLI::App& app, Options& options) {
  Overrides& overrides = options.overrides;
  app.option_defaults()->group("Model");
  app.add_option("--model", options.modelFile, "A Hugging Face config.json or a GGUF file")
      ->type_name("FILE");
  app.add_option("--layers", overrides.layers, "The model's layers; one unless given");
  app.add_option("--q-heads,--q_heads", overrides.qHeads, "Query heads");
  app.add_option("--kv-heads,--kv_heads", overrides.kvHeads, "KV heads");
  app.add_option("--head-dim,--head_dim", overrides.headDim, "Channels of a head");
  app.add_option("--value-dim,--value_dim", overrides.valueDim,
                 "Channels of a value, if not as many as a key's");
  app.add_option_function<std::string>(
         "--dtype",
         [&](const std::string& name) {
           overrides.dtype = name == "bf16" ? FloatType::BF16 : FloatType::F16;
         },
         "The type of q, k and v; default: the model's if that has 16 bits, else f16")
      ->check(CLI::IsMember({"f16", "bf16"}));
  auto* window = app.add_option("--sliding-window,--sliding_window", overrides.slidingWindow,
                                "For all layers; 0: none");
  app.add_option("--attention-chunk,--attention_chunk", overrides.attentionChunk,
                 "In all layers, a token sees only its own chunk of this many; 0: none")
      ->excludes(window);
  app.add_option("--softcap", overrides.softcap, "The soft cap on logits; 0: none");
  app.add_option("--scale", overrides.scale, "Of the logits; default: 1/sqrt(head dim)");
  app.add_flag(
      "--sinks", overrides.sinks,
      "Each query head has a learned sink logit; to keep the first tokens, use --pin-first");
  app.add_flag("--latent", overrides.latent,
               "The values are a latent, and also the first part of each key (MLA)");
}

void declareLayout(CLI::App& app, Overrides& overrides) {
  app.option_defaults()->group("Layout");
  app.add_option("--bits,--quant-bits,--quant_bits", overrides.bits, "Of keys and values");
  app.add_option("--k-bits,--k_bits", overrides.keyBits, "Of keys");
  app.add_option("--v-bits,--v_bits", overrides.valueBits, "Of values");
  app.add_option("--group-size,--group_size", overrides.groupSize, "Values that share a scale");
  app.add_option("--residual-length,--residual_length", overrides.residualLength,
                 "Newest tokens kept in 16 bits");
  app.add_option_function<std::string>(
         "--residual",
         [&](const std::string& name) {
           overrides.residualKind =
               name == "block" ? Residual::Kind::Block : Residual::Kind::Sliding;
         },
         "Whether those tokens are quantized all at once, or the oldest as each new one comes")
      ->check([](const std::string& name) {
        return CLI::Number(name).empty() ? name + " is a length; did you mean --residual-length?"
                                         : "";
      })
      ->check(CLI::IsMember({"block", "sliding"}));
  app.add_option("--exact-first,--exact_first", overrides.exactFirst,
                 "First tokens kept in 16 bits");
  app.add_flag("--rotate", overrides.rotate, "Rotate keys and values first, as llama.cpp does");
}

void declareEviction(CLI::App& app, EvictionOverrides& eviction) {
  app.option_defaults()->group("Eviction");
  app.add_option("--policy", eviction.policy, "One of --list or of the spec's own, or none")
      ->type_name("NAME");
  app.add_option("--heavy-ratio,--heavy_ratio", eviction.heavyRatio,
                 "Tokens kept for their priority, as a share of all prompts so far");
  app.add_option("--recent-ratio,--recent_ratio", eviction.recentRatio,
                 "Newest tokens kept, as a share of all prompts so far");
  app.add_option("--heavy-tokens,--heavy_tokens", eviction.heavyTokens, "The former as a count");
  app.add_option("--recent-tokens,--recent_tokens", eviction.recentTokens, "The latter as a count");
  app.add_option("--pin-first,--pin_first", eviction.pinFirst, "First tokens, always kept");
  app.add_option("--slack", eviction.slack, "How far a head may outgrow its budget");
  app.add_option("--min-length,--min_length", eviction.minLength,
                 "Heads with fewer tokens are left alone");
  app.add_option("--threshold", eviction.threshold,
                 "Tokens of lower priority are evicted, even within the budget");
  app.add_option("--window", eviction.observedQueries,
                 "Observe only each prompt's last queries; 0: all");
  app.add_option_function<std::string>(
         "--pooling",
         [&](const std::string& name) {
           eviction.pooling = Eviction::Pooling::None;
           if (name == "avgpool") eviction.pooling = Eviction::Pooling::Average;
           if (name == "maxpool") eviction.pooling = Eviction::Pooling::Maximum;
         },
         "Of neighbouring tokens' priorities")
      ->check(CLI::IsMember({"avgpool", "maxpool", "none"}));
  app.add_option("--kernel-size,--kernel_size", eviction.poolSize, "Tokens pooled; odd");
  app.add_option_function<std::string>(
         "--eviction-strategy,--eviction_strategy",
         [&](const std::string& name) { eviction.pyramid = name == "pyramid"; },
         "How the heavy tokens are spread over the layers")
      ->check(CLI::IsMember({"uniform", "pyramid"}));
  app.add_flag("--mean", eviction.mean,
               "Divide summed attention by the queries that saw the token");
  app.add_flag("--simulate", eviction.simulate, "Only mask evicted tokens, and free nothing");
}

// These take True or False, as the Python programs that they come from do.
void declareSwitches(CLI::App& app, Overrides& overrides) {
  const auto isBoolean = CLI::IsMember({"True", "False", "1", "0"}, CLI::ignore_case);
  app.option_defaults()->group("Compatibility");
  app.add_option("--full-model,--full_model", overrides.uncompressed,
                 "True: no quantization and no eviction, whatever else is given")
      ->check(isBoolean);
  const std::string snap = "snapkv";  // the one policy that has a flag of its own
  app.add_option_function<bool>(
         "--use-snap,--use_snap",
         [&overrides, snap](bool chosen) {
           if (!chosen) return;
           if (overrides.eviction.policy.value_or(snap) != snap) {
             throw CLI::ValidationError("--use_snap", "True contradicts --policy");
           }
           overrides.eviction.policy = snap;
         },
         "True: --policy " + snap)
      ->check(isBoolean);
  app.add_option("--use-eviction-flash,--use_eviction_flash",
                 "Changes nothing, since kvx never holds the attention matrix")
      ->check(isBoolean);
}

void declareKernels(CLI::App& app, Options& options) {
  app.option_defaults()->group("Kernels");
  app.add_option("--target", options.targets, "Such as sm_90,vulkan; default: the devices present")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all();
  app.add_option("--for-device,--for_device", options.forDevices,
                 "Compile for this Vulkan device's paths and limits: a description's file, a "
                 "shipped one such as radeon-8060s, or vulkan:N; may be repeated")
      ->type_name("DEVICE")
      ->allow_extra_args(false)
      ->take_all();
  app.add_flag("--paged", options.paged, "For an engine that owns the pages; see kvx_paged.h");
  app.add_option("--db", options.databases,
                 "Compile in this tuning database's schedules; default: the shipped ones")
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->take_all();
  app.add_option("--schedule", options.schedules,
                 "Compile in only these schedules, the first being the default; may be repeated")
      ->allow_extra_args(false)
      ->take_all();
}

void declareOutput(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  app.add_option("-o,--output", options.output, "The library's folder")->type_name("DIR");
  auto* emit =
      app.add_option("--emit", options.emit, "Print a stage and write no library")
          ->check(CLI::IsMember({"config", "spec", "ir", "cuda", "ptx", "spirv", "schedules"}));
  app.add_option("--kernel", options.role, "Print only these kernels")
      ->check(CLI::IsMember(std::vector<std::string>(kRoleNames.begin(), kRoleNames.end())))
      ->needs(emit);
  auto* plan =
      addParsedFlag(
          app, "--plan", [&](const std::string& text) { options.plan = parseWorkload(text); },
          "Print the memory that the cache would take")
          ->type_name("BATCHxCONTEXT")
          ->excludes(emit, "--paged");
  addParsedFlag(
      app, "--memory", [&](const std::string& text) { options.memory = parseBytes(text); },
      "Say whether the plan fits in this much, such as 80GiB or 1.5GB")
      ->type_name("SIZE")
      ->needs(plan);
  app.add_flag("--json", options.json, "Print the plan as JSON")->needs(plan);
  auto* list = app.add_flag("--list", options.list, "Print the presets and the policies")
                   ->excludes(emit, plan);
  auto* devices =
      app.add_flag(
             "--devices", options.listDevices,
             "Print the devices present, or that of --for-device, and the path that each takes")
          ->excludes(emit, plan, list);
  app.add_flag("--print-targets", options.printTargets,
               "Print as JSON what --target and --for-device come to, or the best for this machine")
      ->excludes(emit, plan, list, devices);
  app.add_option("--describe-device,--describe_device", options.describedDevice,
                 "Print a Vulkan device's description, for --for-device")
      ->type_name("DEVICE")
      ->excludes(emit, plan, list, devices);
}

}  // namespace

void declareOptions(CLI::App& app, Options& options) {
  // A flag appended to a command wins over one already in it.
  app.option_defaults()->take_last();
  auto* spec = app.add_option("SPEC", options.specFile, "A .mlir file with one kvx.cache")
                   ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  auto* preset = app.add_option("--preset", options.preset, "A shipped spec; see --list")
                     ->type_name("NAME")
                     ->excludes(spec);
  auto* config = app.add_option("--config", options.configFile,
                                "A benchmark's config.yaml, for its layout and its policy")
                     ->type_name("FILE")
                     ->excludes(spec, preset);
  auto* laneIr = app.add_option("--ir", options.laneIrFile, "Lane IR, to print with --emit")
                     ->type_name("FILE")
                     ->excludes(spec, preset, config);
  auto* upgrade = app.add_option("--upgrade", options.upgraded,
                                 "Build a library again from its own spec, manifest and tuning")
                      ->type_name("DIR");
  declareModel(app, options);
  declareLayout(app, options.overrides);
  declareEviction(app, options.overrides.eviction);
  declareSwitches(app, options.overrides);
  declareKernels(app, options);
  declareOutput(app, options);
  laneIr->needs("--emit")->excludes("--kernel");
  app.final_callback([&options, &app, upgrade] {
    if (options.upgraded) {
      if (options.upgraded->empty()) throw CLI::ValidationError("--upgrade", "is empty");
      for (const CLI::Option* given : app.parse_order()) {
        if (given != upgrade) throw CLI::ExcludesError("--upgrade", given->get_name());
      }
      return;
    }
    if (options.list || options.listDevices || options.printTargets || options.describedDevice) {
      return;
    }
    if (options.emit == "config" && !options.configFile) {
      throw CLI::RequiresError("--emit config", "--config");
    }
    if (!options.specFile && !options.preset && !options.configFile && !options.laneIrFile) {
      throw CLI::RequiredError("a SPEC file or --preset");
    }
    if (options.output.empty() && options.emit.empty() && !options.plan) {
      throw CLI::RequiredError("one of -o DIR, --emit and --plan");
    }
  });
}

}  // namespace kvx::gen
