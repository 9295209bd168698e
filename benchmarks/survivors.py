"""The error of a cache's oldest keys after long eviction, and the pages that it then holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from script_flags import Parser, positive

import kvx

DIM = 64
DRIFT = 0.006  # for each token, as RoPE moves the constant in pair 50 of hard_keys.py
STEPS_BETWEEN_SAMPLES = 97  # prime, so that samples do not keep step with repacks


class Decay(NamedTuple):
    """Each is a ratio to the same survivors, stored afresh."""

    error: float  # of the older half of the keys
    pages: float  # on average, over the second half of the run


def measure(
    spec: str,
    policy: str,
    device: kvx.Device,
    kept: int,
    steps: int,
    *,
    drifts: bool = False,
    **overrides: Any,
) -> Decay:
    recent = {"streaming": kept - 4, "tova": 1}.get(policy, kept // 4)
    pinned = {"streaming": 4, "kvcachex": 16}.get(policy, 0)
    budget: dict[str, Any] = {
        "recent_tokens": recent,
        "heavy_tokens": kept - recent - pinned,
        "slack": 0,
    }
    library = kvx.compile(
        spec, policy=policy, q_heads=1, head_dim=DIM, target=device.target, **budget, **overrides
    )
    q, k, v = np.random.default_rng(0).normal(size=(3, kept + steps, 1, DIM)).astype(np.float16)
    if drifts:
        k[:, 0, 0] += np.arange(kept + steps) * DRIFT
        q[:, 0, 0] = 0  # or the drift alone would decide which tokens stay

    def run(prompt: Any, later: range) -> tuple[Any, Any, float]:
        with kvx.Cache(library, device) as cache:
            sequence = cache.sequence()
            cache.plan([sequence], kept, append_only=True)
            cache.append(0, k[prompt], v[prompt], q=q[prompt])
            pages = []
            for done, at in enumerate(later):
                cache.plan([sequence], 1)
                cache.step(0, q[at : at + 1], k[at : at + 1], v[at : at + 1])
                if 2 * done > steps and done % STEPS_BETWEEN_SAMPLES == 0:
                    pages.append(cache.stats().pages)
            held = sequence.read(0)
            live = held.positions[0] >= 0
            mean_pages = float(np.mean(pages or cache.stats().pages))
            return held.positions[0, live], held.keys[0, live], mean_pages

    positions, survivors, pages = run(np.arange(kept), range(kept, kept + steps))
    _, fresh, needed = run(positions, range(0))
    errors = [np.linalg.norm((keys - k[positions, 0])[: kept // 2]) for keys in (survivors, fresh)]
    return Decay(float(errors[0] / errors[1]), pages / needed)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--presets", nargs="+", default=["kvx", "kvcachex", "kivi"])
    parser.add_argument(
        "--policies", nargs="+", default=["streaming", "h2o", "h2o_mean", "kvcachex", "tova"]
    )
    parser.add_argument("--bits", type=positive, help="in place of each preset's")
    parser.add_argument("--drifts", action="store_true", help="a channel of the keys keeps growing")
    parser.add_argument("--kept", type=positive, default=1024)
    parser.add_argument("--steps", type=positive, default=16000)
    flags = parser.parse_args()
    device = kvx.Device(flags.device)
    print(f"{device.name}\n\n| Preset | Policy | Error | Pages |\n|---|---|---|---|")
    for preset in flags.presets:
        for policy in flags.policies:
            error, pages = measure(
                preset,
                policy,
                device,
                flags.kept,
                flags.steps,
                drifts=flags.drifts,
                bits=flags.bits,
            )
            print(f"| `{preset}` | `{policy}` | {error:.2f} | {pages:.2f} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except kvx.Error as failure:
        raise SystemExit(f"error: {failure}") from None
