"""Each input of docs/limits.md at its limit and past it, under a cap on memory and on CPU time."""

import json
import resource
import struct
import subprocess
from pathlib import Path

import pytest

MIB = 1 << 20
CPU_SECONDS = 30
VALUES = 1_000_000
# Past a limit of size, nothing is parsed. Below it, a parser may build a tree many times as large.
MEMORY_TO_REFUSE, MEMORY_TO_READ = 512 * MIB, 1024 * MIB
MODEL = ["--q-heads=1", "--head-dim=16"]
CACHE = "kvx.cache @c { kvx.keys none  kvx.values none }\n"
CONFIG = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 16}
DATABASE = {"version": 1, "entries": []}


def capped(command, memory):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)


def accepted(command):
    done = capped(command, MEMORY_TO_READ)
    assert done.returncode == 0, done.stderr


def refused(command, cause, memory=MEMORY_TO_REFUSE):
    done = capped(command, memory)
    assert done.returncode in (1, 2), done.stderr
    (message,) = done.stderr.splitlines()
    assert cause in message


@pytest.fixture
def write(tmp_path):
    """Writes the test's one file. With a size, the rest of it is a hole."""
    path = tmp_path / "input"

    def written(data, size=None):
        with path.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.truncate(size)
        return path

    yield written
    path.unlink(missing_ok=True)


def with_key(fields, value):
    return json.dumps(fields)[:-1] + f', "extra": {value}}}'


def nested(fields, depth):
    return with_key(fields, "[" * (depth - 1) + "]" * (depth - 1))


def crowded(fields, size):
    """As many objects as fit, which is what costs a parser most."""
    return with_key(fields, "[" + "{}," * (size // 3 - 400) + "{}]").ljust(size)


def spec(path):
    return ["kvx-gen", path, *MODEL, "--emit=spec"]


def model(path):
    return ["kvx-gen", "--preset=f16", "--model", path, "--emit=spec"]


def database(path):
    return ["kvx-tune", "show", path]


def test_a_spec(write):
    def ops(count):
        adds = "".join(f"%x{i + 1} = arith.addf %x{i}, %x{i} : f32\n" for i in range(count - 1))
        encode = f"kvx.encode (%x0, %top) {{ {adds} kvx.yield %x{count - 1} }}"
        return f"kvx.format @f levels uniform {{ {encode} }}\n{CACHE}"

    accepted(spec(write(CACHE.ljust(MIB))))
    refused(spec(write(CACHE.ljust(MIB + 1))), "limit of 1 MiB")
    refused(spec("/dev/zero"), "limit of 1 MiB")
    refused(spec(write("module {" * 100_000)), "deeper than the limit of 32")
    accepted(spec(write(ops(1024))))
    refused(spec(write(ops(1025))), "at most 1024 ops")


def test_a_spec_of_as_many_ranges_as_fit(write):
    line = "kvx.layers 0 to -1 { kvx.attention sliding_window 9 }\n"
    ranges = line * ((MIB - len(CACHE)) // len(line))
    accepted([*spec(write(CACHE.replace("}", ranges + "}"))), "--layers=1024"])


@pytest.mark.parametrize("command", [["kvx-opt"], ["kvx-gen", "--emit=cuda", "--ir"]])
def test_lane_ir(command, write):
    refused([*command, write("", 64 * MIB + 1)], "limit of 64 MiB")
    refused([*command, write("module {" * 100_000)], "deeper than the limit of 128")


def test_a_config(write):
    accepted(model(write(crowded(CONFIG, 16 * MIB))))
    refused(model(write("{", 16 * MIB + 1)), "limit of 16 MiB")
    refused(model("/dev/zero"), "limit of 16 MiB")
    accepted(model(write(nested(CONFIG, 32))))
    for depth in 33, 1_000_000:
        refused(model(write(nested(CONFIG, depth))), "limit of 32")
    refused(model(write(json.dumps(CONFIG | {"num_hidden_layers": 10**9}))), "limit is 1024")


def gguf(value, keys=5):
    """A model whose last key has this type and value."""

    def text(words):
        return struct.pack("<Q", len(words)) + words.encode()

    data = b"GGUF" + struct.pack("<IQQ", 3, 0, keys)
    data += text("general.architecture") + struct.pack("<I", 8) + text("llama")
    for key, count in ("block_count", 1), ("attention.head_count", 1), ("embedding_length", 16):
        data += text(f"llama.{key}") + struct.pack("<II", 4, count)
    return data + text("extra") + value


def test_a_gguf_file(write):
    def lists(depth):
        return struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * (depth - 1) + bytes(12)

    def texts(count):
        return struct.pack("<IIQ", 9, 8, count)

    terabyte = 1 << 40
    accepted(model(write(gguf(texts(255 * MIB // 8)), terabyte)))
    refused(model(write(gguf(texts(1 << 62)), terabyte)), "limit of 256 MiB")
    refused(model(write(gguf(lists(1), keys=65537), terabyte)), "limit of 65536")
    accepted(model(write(gguf(lists(32)))))
    for depth in 33, 1_000_000:
        refused(model(write(gguf(lists(depth)))), "deeper than the limit of 32")


def test_a_kvcachex_configuration(write):
    def configuration(text, size=None):
        return ["kvx-gen", "--config", write(text, size), *MODEL, "--emit=spec"]

    accepted(configuration("runtime: {seed: 1}".ljust(MIB)))
    refused(configuration("#", MIB + 1), "limit of 1 MiB")
    refused(configuration("[" * 500_000), "32")
    doublings = "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
    refused(configuration("a0: &a0 x\n" + doublings), "10000")


def test_a_database(write):
    shipped = Path(__file__).parents[2] / "kernels_generated/tuning/sm_90.json"
    entry = json.loads(shipped.read_text())["entries"][0]
    count = (VALUES - 3) // (len(entry) + 1)
    entries = [entry | {"context": context + 1} for context in range(count)]
    accepted(database(write(json.dumps(DATABASE | {"entries": entries}))))
    refused(database(write("{", 64 * MIB + 1)), "larger than 64 MiB")
    accepted(database(write(nested(DATABASE, 16))))
    for depth in 17, 1_000_000:
        refused(database(write(nested(DATABASE, depth))), "nested more than 16 deep")


def test_a_database_of_as_many_values_as_fit(write):
    def objects(count):
        """Under the longest keys that fit. The rest of the file is 4 values."""
        members = ",".join(f'"{index:060}":{{}}' for index in range(count - 4))
        return with_key(DATABASE, "{" + members + "}").ljust(64 * MIB)

    accepted(database(write(objects(VALUES))))
    refused(database(write(objects(VALUES + 1))), f"more than {VALUES} values")
    refused(database(write(crowded(DATABASE, 64 * MIB))), f"more than {VALUES} values")


def test_a_merge_never_writes_what_cannot_be_read(write, tmp_path):
    half = [0] * (VALUES // 2)
    output = tmp_path / "merged.json"
    output.write_text(before := json.dumps(DATABASE | {"first": half}))
    merge = ["kvx-tune", "merge", write(json.dumps(DATABASE | {"second": half})), "-o", output]
    refused(merge, f"would have more than {VALUES} values")
    assert output.read_text() == before


def test_a_journal(write):
    def report(text, size=None):
        path = write(text, size)
        return ["kvx-tune", "report", path.replace(path.with_suffix(".jsonl")), "-o", path]

    refused(report("{", 64 * MIB + 1), "larger than 64 MiB")
    refused(report("[" * 8193), "longer than 8 KiB")
    for garbage in "not\na journal\n", "[" * 8192, b"\xff\x00\x01":
        refused(command := report(garbage), "none of its lines is a record")
        assert not command[-1].exists()
    accepted(report('\ufeff{"version":1,"ev\r\n\r\n{"ver'))  # as killed writers leave it


def test_a_vulkan_device_description(write):
    def describe(text, size=None):
        return [
            "kvx-gen",
            "--preset=f16",
            *MODEL,
            "--emit=spirv",
            "--for-device",
            write(text, size),
        ]

    refused(describe("{", MIB + 1), "larger than 1 MiB")
    accepted(describe(nested({"version": 1}, 16)))
    for depth in 17, 500_000:
        refused(describe(nested({"version": 1}, depth)), "nested more than 16 deep")


def test_a_manifest(write):
    """That of the folder which kvx-gen is to replace, or which kvx-tune prunes for."""
    for text, size, cause in (
        ("[" * (16 * MIB), None, "nested more than 16 deep"),
        (crowded(CONFIG, 16 * MIB), None, f"more than {VALUES} values"),
        ("{", 1 << 40, "larger than 16 MiB"),
    ):
        path = write(text, size)
        path.replace(path.with_name("manifest.json"))
        refused(["kvx-tune", "prune", write(json.dumps(DATABASE)), path.parent], cause)
        command = ["kvx-gen", "--preset=f16", *MODEL, "--target=sm_90", "-o", path.parent]
        refused(command, "has no manifest.json from kvx-gen")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    command = ["kvx-gen", "--preset=f16", *MODEL, "--target=vulkan-portable", "-o", folder]
    subprocess.run(command, check=True)
    return folder


def test_a_trace(library, write):
    def replay(header, length=None, size=None):
        path = write(struct.pack("<Q", length or len(header)) + header.encode(), size)
        return ["kvx-run", library, "--input", path]

    # Each header is read to its end if it is missing only the tensors.
    empty = {"__metadata__": {}}
    for header in crowded(empty, 16 * MIB), nested(empty, 16):
        refused(replay(header), '"extra" needs a dtype', MEMORY_TO_READ)
    refused(replay("{", 16 * MIB + 1, 1 << 40), "the limit is 16777216")
    for depth in 17, 1_000_000:
        refused(replay(nested(empty, depth)), "deeper than 16")
    tokens = (1 << 24) + 1
    tensor = {"dtype": "F16", "shape": [tokens, 1, 16], "data_offsets": [0, 32 * tokens]}
    refused(replay(json.dumps(dict.fromkeys("qkv", tensor)), size=1 << 40), "1 to 16777216")


def test_a_library(library, write):
    path = write(next(library.glob("*.so")).read_bytes(), 1024 * MIB + 1)
    refused(["kvx-run", path, "--input", path], "larger than 1024 MiB")


def test_a_workload(library):
    for workload in "65537x1", "1x16777217", "9" * 100_000 + "x1":
        refused(["kvx-bench", library, "--workload", workload], "a batch of 1 to 65536")
    plan = ["kvx-gen", "--preset=kivi", *MODEL, "--plan"]
    largest = f"{1 << 20}x{1 << 30}"
    accepted([*plan, largest, "--layers=128"])
    refused([*plan, largest, "--layers=1024"], "more than 2^64 bytes")
    refused([*plan, f"1x{(1 << 30) + 1}"], "--plan")
