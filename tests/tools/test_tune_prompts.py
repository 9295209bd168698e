"""kvx-tune on the kernels that store and score a prompt."""

import json

import pytest
from commands import QUICKLY, entries, succeed

SMALL = ("--workload", "2x260", *QUICKLY)


@pytest.fixture
def own(generate, tmp_path):
    def copy(*flags):
        return generate("--preset", "kivi", *flags).copy(tmp_path / "library")

    return copy


def candidates(library, kernel):
    flags = ("--target", library.target, "--emit", "schedules", "--kernel", kernel)
    return succeed("kvx-gen", library.folder / "spec.mlir", *flags).split()


def compiled(library, kernel):
    kernels = json.loads((library.folder / "manifest.json").read_text())["kernels"]
    return [each["schedule"] for each in kernels if each["role"] == kernel]


@pytest.mark.parametrize(
    ("kernel", "flags"),
    [
        ("append", ()),
        ("append", ("--policy", "h2o")),
        ("score", ("--policy", "snapkv")),
        ("score", ("--policy", "tova")),
        pytest.param("score", ("--policy", "h2o"), marks=pytest.mark.graphs),
    ],
)
@pytest.mark.full
def test_the_winner_is_stored_compiled_in_and_used(own, tmp_path, kernel, flags):
    library = own(*flags)
    default, *_, last = candidates(library, kernel)
    assert compiled(library, kernel) == [default]
    (search,) = library.json("kvx-tune", "--kernel", kernel, "--schedule", last, *SMALL)
    assert (search["kernel"], search["schedule"]) == (kernel, last)
    assert compiled(library, kernel) == [default, last]

    key = "score_" if kernel == "score" else ""
    rows = library.json("kvx-bench", "--append", "--workload", "2x260,1x40,1x1", "--rotate-mb", 0)
    assert [(row[key + "schedule"], row[key + "tuning"]) for row in rows] == [
        (last, "exact"),
        (last, "nearest"),
        (default, "default"),
    ]
    assert f"{kernel} kernel" in succeed("kvx-tune", "show", library.folder)
    succeed("kvx-tune", "report", library.folder, "-o", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count(f"{kernel} kernel, shape") == 1


@pytest.mark.full
def test_an_append_that_stores_other_bits_costs_only_itself(
    own, generate, faulty_tuner, monkeypatch
):
    library = own()
    (other,) = generate("--preset", "kivi", "--dtype", "bf16").folder.glob("*.so")
    monkeypatch.setenv("OTHER_LIBRARY", str(other))
    default, second, *_ = candidates(library, "append")
    flags = ("--kernel", "append", "--schedule", second, "--schedule", default, *SMALL)
    (search,) = library.json(faulty_tuner("swap-append"), *flags)
    assert "other bits than the default's" in search["trials"][0]["rejected"]
    assert search["schedule"] == default


def test_wrong_scores_are_rejected(own, faulty_tuner):
    library = own("--policy", "h2o")
    flags = ("--kernel", "score", "--schedule", candidates(library, "score")[-1], *SMALL)
    assert "its scores are off" in library.refusal(faulty_tuner("skewed"), *flags)


@pytest.mark.full
def test_an_entry_for_other_code_stays_until_it_is_pruned(own, tmp_path):
    library, shared = own(), tmp_path / "team.json"
    flags = ("--kernel", "append", *SMALL, "--db", shared)
    (search,) = library.json("kvx-tune", *flags, "--exhaustive")
    assert [trial["schedule"] for trial in search["trials"]] == candidates(library, "append")
    (entry,) = entries(shared)
    old = entry | {"content": "old", "baseline": "old"}
    shared.write_text(json.dumps({"version": 1, "entries": [entry, old, old | {"batch": 3}]}))

    library.json("kvx-tune", *flags, "--schedule", candidates(library, "append")[-1])
    assert [each["baseline"] for each in entries(shared)] == [entry["baseline"], "old", "old"]
    succeed("kvx-tune", "prune", shared, library.folder)
    kept = [(each["batch"], each["baseline"]) for each in entries(shared)]
    assert kept == [(2, entry["baseline"]), (3, "old")]


def test_flags_that_do_not_suit_the_kernel_are_refused(kivi):
    assert "needs a policy" in kivi.refusal("kvx-tune", "--kernel", "score")
    assert "--tokens" in kivi.refusal("kvx-tune", "--kernel", "append", "--tokens", 2)
    assert "not for --kernel step" in kivi.refusal("kvx-tune", "--schedule", "append:blocks=4")
