"""What the tests add to vLLM's processes."""

import os


def platform():
    return "cpu_platform.WithoutKernels" if os.environ.get("TRITON_INTERPRET") else None


class Poisoning:
    def poison_pool(self):
        """Bytes of 0xff are NaN in every type that a cache holds."""
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        for layer in layers:
            backend = getattr(layer, "get_attn_backend", None)
            if backend and backend().get_name() == "KVX":
                layer.kv_cache.fill_(0xFF)
