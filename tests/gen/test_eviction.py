"""The flags that choose a policy and its budget, and what the library then holds."""

import pytest
from kvx_gen import KIVI, POLICIES, SMALL, manifest, plan, refusal, succeed, write

MINIKV_FLAGS = (
    "--full_model False --use_snap False --heavy_ratio 0.2655 --recent_ratio 0.2655 "
    "--eviction_strategy uniform --use_eviction_flash False --quant_bits 2 --group_size 16 "
    "--residual_length 128"
)


def spec_of(flags):
    return succeed(*SMALL, *flags.split(), "--emit", "spec")


def eviction_of(flags):
    lines = (line.strip() for line in spec_of(flags).splitlines())
    return next((line for line in lines if line.startswith("kvx.evict")), None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--policy h2o", "@h2o heavy 0.25 recent 0.25 at every_step scope each_head"),
        ("--policy streaming --heavy-ratio 1", "heavy 1 recent 2000 tokens pin_first 4"),
        ("--policy h2o --heavy-tokens 0 --recent-tokens 9", "heavy 0 tokens recent 9 tokens"),
        ("--policy h2o --recent-ratio 0", "heavy 0.25 recent 0 at"),
        ("--policy h2o --pin-first 2 --slack 3 --min-length 4", "first 2 slack 3 min_length 4"),
        ("--policy h2o --simulate", " simulate"),
        ("--policy h2o --pooling maxpool", "pool maximum<5>"),
        ("--policy snapkv --window 16 --kernel-size 9", "window 16 pool average<9>"),
        ("--policy snapkv --recent-tokens 7", "heavy 0.5 recent 7 tokens"),
        ("--policy minikv --eviction-strategy pyramid", "pyramid 7 "),
        ("--policy pyramidkv --eviction-strategy pyramid", "pyramid 20 "),
        ("--policy pyramidkv --eviction-strategy uniform", "recent window at prefill"),
    ],
)
def test_a_flag_amends_the_policys_defaults(flags, expected):
    eviction = eviction_of("--preset kivi " + flags)
    assert expected in eviction
    underscored = " ".join(word[:2] + word[2:].replace("-", "_") for word in flags.split())
    assert eviction_of("--preset kivi " + underscored) == eviction


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_resolves_to_a_spec_that_needs_no_flags(policy, tmp_path):
    text = spec_of(f"--preset q4_0 --policy {policy}")
    assert f"kvx.evict @{policy} " in text
    assert succeed(write(tmp_path / "spec.mlir", text), "--emit", "spec") == text


def test_another_policy_brings_its_own_defaults():
    assert eviction_of("--preset kvcachex --policy h2o") == eviction_of("--preset f16 --policy h2o")
    assert eviction_of("--preset minikv --policy none") is None


def test_mean_divides_by_the_queries():
    averaged = spec_of("--preset f16 --policy h2o --mean").replace("@h2o", "@h2o_mean")
    assert averaged == spec_of("--preset f16 --policy h2o_mean")


def test_minikvs_flags_work_as_its_users_type_them():
    flags = "--preset minikv " + MINIKV_FLAGS
    assert "@minikv heavy 0.2655 recent 0.2655 at prefill" in eviction_of(flags)
    assert "@snapkv heavy 0.2655 recent 0.2655 at prefill" in eviction_of(
        flags + " --use_snap True"
    )
    assert spec_of(flags + " --use_eviction_flash True") == spec_of(flags)
    assert spec_of(flags + " --full_model True") == spec_of("--preset f16").replace(
        "@f16", "@minikv"
    )


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ("--policy h2o --heavy-ratio 1.5", ["--heavy-ratio", "0 to 1", "1.5"]),
        ("--policy h2o --recent_ratio -0.1", ["--recent-ratio", "0 to 1"]),
        ("--policy h2o --heavy-ratio nan", ["--heavy-ratio", "not a finite"]),
        ("--policy h2o --heavy-ratio 0 --recent-ratio 0", ["--heavy-ratio, --recent-ratio"]),
        ("--policy knorm --heavy-tokens 0", ["--heavy-tokens", "keep nothing"]),
        ("--policy h2o --heavy-tokens -1", ["--heavy-tokens"]),
        ("--policy h2o --heavy-tokens 5 --heavy-ratio 0.5", ["--heavy-ratio", "--heavy-tokens"]),
        ("--policy snapkv --kernel-size 4", ["--kernel-size", "odd"]),
        ("--policy h2o --kernel-size 3", ["--kernel-size", "--pooling"]),
        ("--policy knorm --mean", ["--mean", "no summed attention"]),
        ("--policy kvcachex --eviction-strategy pyramid", ["--eviction-strategy", "one set"]),
        ("--policy h2o --use_snap True", ["--use_snap", "--policy"]),
        ("--full_model maybe", ["--full-model", "maybe"]),
        ("--slack 8", ["--slack", "--policy"]),
    ],
)
def test_a_bad_setting_names_its_flag(flags, causes):
    message = refusal(*KIVI, *flags.split(), "--emit", "spec")
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    "policy", ["minikv", "pyramidkv", "knorm", "h2o --eviction-strategy pyramid"]
)
def test_the_plan_never_cuts_a_short_prompt_by_a_ratio(policy):
    flags = (*KIVI, "--layers", 8, "--policy", *policy.split())
    for tokens in 44, 128:
        assert plan(*flags, workload=f"1x{tokens}")["kept"] == tokens


def test_the_plan_counts_a_whole_shared_set_in_a_layer_with_a_window():
    flags = (*KIVI, "--policy", "kvcachex")
    assert plan(*flags, "--sliding-window", 50)["page_bytes"] == plan(*flags)["page_bytes"]


def test_the_plan_counts_the_budget():
    def planned(flags):
        return plan(*KIVI, "--layers", 8, *flags.split(), workload="1x65536")

    whole, half = planned(""), planned("--policy minikv")
    assert (whole["kept"], whole["ledger_bytes"]) == (65536, 0)
    assert half["kept"] == 32768
    assert half["page_bytes"] == pytest.approx(whole["page_bytes"] / 2, rel=0.01)
    assert half["ledger_bytes"] >= 8 * 32768 * 8
    assert half["bytes_f16"] == whole["bytes_f16"]
    assert planned("--policy minikv --eviction-strategy pyramid")["kept"] in (32767, 32768)
    assert planned("--policy kvcachex")["kept"] == 384 + 64
    assert planned("--policy minikv --simulate")["page_bytes"] >= whole["page_bytes"]


def test_a_budget_changes_no_kernel_and_only_attention_needs_a_score_kernel(tmp_path):
    def kernels(flags):
        succeed(*KIVI, *flags.split(), "--target", "vulkan-portable", "-o", tmp_path)
        assert manifest(tmp_path)["policy"] == flags.split()[1]
        return {k["role"]: (k["shape"], k["content"]) for k in manifest(tmp_path)["kernels"]}

    h2o, streaming = kernels("--policy h2o"), kernels("--policy streaming")
    assert kernels("--policy h2o --heavy-tokens 7 --slack 5 --eviction-strategy pyramid") == h2o
    assert set(h2o) - set(streaming) == {"score"}
    assert all(a != b for a, b in zip(h2o["evict"], streaming["evict"], strict=True))
