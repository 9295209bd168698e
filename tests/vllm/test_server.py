"""`vllm serve` in its own process, with the one flag that the README gives."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import tiny_models
from serving import MODEL, ON_GPU

# Without these, a CPU would take hours to warm up.
SMALL = "--enforce-eager --max-model-len 512 --max-num-seqs 2 --max-num-batched-tokens 256"
SMALL += " --kv-cache-memory-bytes 67108864"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def served(log):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--attention-backend", "KVX"]
    command += ["--host", "127.0.0.1", "--port", str(port), *([] if ON_GPU else SMALL.split())]
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(1)
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=direct)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def test_it_answers_an_openai_client_from_quantized_blocks(tmp_path):
    days = " ".join(f"On day {day} it rained." for day in range(1, 30))
    story = f"My cat is called Pumpkin. {days} What is my cat called?"
    log = tmp_path / "log"
    with served(log) as client:
        reply = client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": story}], max_tokens=12, temperature=0
        )
    assert reply.usage.prompt_tokens > 200
    assert "Pumpkin" in reply.choices[0].message.content
    text = log.read_text()
    bits = re.search(r"as kvx:residual=block:exact_first=1: (\S+) bits per value", text)[1]
    assert 4 < float(bits) < 4.7
    assert re.search(r"KV cache size: [\d,]+ tokens", text)


def test_the_benchmark_counts_the_tokens_that_fit(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/in_vllm.py"
    engine = {"enforce_eager": True, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 41}
    engine["kv_cache_memory_bytes"] = 64 << 20
    flags = ["--model", tiny_models.save("llama", tmp_path), "--engine", json.dumps(engine)]
    flags += [
        "--caches=kvx",
        "--batch=2",
        "--context=300",
        "--lone=20",
        "--prompt=300",
        "--steps=4",
    ]
    table = subprocess.run([sys.executable, script, *flags], stdout=subprocess.PIPE, check=True)
    cells = table.stdout.decode().splitlines()[-1].split("|")
    # A request of about 306 tokens has three blocks, and its tail takes two more.
    assert int(cells[4].replace(",", "")) == pytest.approx(40 / 5 * 306, rel=0.02)
