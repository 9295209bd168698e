#!/usr/bin/env python3
"""Decodes over one long context that is split among the ranks of torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank holds a share of one layer's tokens, and attends over that. The partial outputs are
merged by their log-sum-exp, so a step sends one row of outputs and never a key or a value.
"""

import argparse
import os

import torch
import torch.distributed as dist

# PyTorch would import this later, and its default arguments would then keep the process group
# alive. gloo's threads abort the process if they are still at work when Python ends.
import torch.distributed.nn

import kvx

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64
BLOCK = 256  # the context is dealt out in blocks of this many tokens


def random_tokens(count: int, seed: int, device: torch.device) -> list[torch.Tensor]:
    """Stands in for a model's q, k and v, which are the same on every rank."""
    random = torch.Generator().manual_seed(seed)
    shapes = [(count, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]
    return [torch.randn(shape, generator=random).to(device, torch.float16) for shape in shapes]


def attend(sequence: kvx.Sequence, token: list[torch.Tensor], keeper: int) -> torch.Tensor:
    """One token's attention over the whole context. The rank `keeper` stores the token."""
    q, k, v = token
    out = torch.empty_like(q, dtype=torch.float32)
    lse = out.new_empty((1, Q_HEADS))
    sequence.cache.plan([sequence], 1)
    sequence.cache.step(0, q, k, v, out=out, lse=lse)
    if dist.get_rank() != keeper:
        sequence.drop(1)

    highest = lse.clone()
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    weight = (lse - highest).exp()[..., None]
    sums = torch.cat([weight * out, weight], dim=-1)
    if dist.get_rank() != keeper:
        # A step sees its own token, which must count only once. That is no larger a term than the
        # keeper's, so taking it out here loses no precision.
        k, v = (x.float().repeat_interleave(Q_HEADS // KV_HEADS, dim=1) for x in (k, v))
        logit = (q * k).sum(dim=-1) * sequence.cache.library.layer(0).scale
        own = (logit - highest).exp()[..., None]
        sums -= torch.cat([own * v, own], dim=-1)
    dist.all_reduce(sums)
    return sums[..., :-1] / sums[..., -1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", default="q4_0", help="default: %(default)s")
    parser.add_argument("--context", type=int, default=4096, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--output", help="a file for the outputs, as torch.save writes it")
    flags = parser.parse_args()
    if flags.context < 0 or flags.steps < 1:
        parser.error("--context must be at least 0, and --steps at least 1")

    device = torch.device("cpu")
    if flags.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(flags.backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    library = kvx.compile(
        flags.preset,
        q_heads=Q_HEADS,
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        target="vulkan-portable" if device.type == "cpu" else None,
    )
    cache = kvx.torch.Cache(library, device)
    sequence = cache.sequence()

    for start in range(rank * BLOCK, flags.context, ranks * BLOCK):
        _, k, v = random_tokens(min(BLOCK, flags.context - start), start, device)
        cache.plan([sequence], len(k), append_only=True)
        cache.append(0, k, v)
    outputs = [
        attend(sequence, random_tokens(1, flags.context + step, device), keeper=step % ranks)
        for step in range(flags.steps)
    ]

    held = f"{sequence.length} tokens in {cache.stats().page_bytes} bytes of pages"
    print(f"rank {rank} of {ranks}, on {cache.device}, holds {held}\n", end="")
    if flags.output and rank == 0:
        torch.save(torch.cat(outputs).cpu(), flags.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
