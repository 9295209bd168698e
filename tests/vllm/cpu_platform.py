"""Runs vLLM's CUDA build on a CPU, where it has no compiled kernels of its own."""

from vllm.platforms.cpu import CpuPlatform


class WithoutKernels(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none for a CPU in this build."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Triton's interpreter runs the originals."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """The CPU platform would take its own backend. This one obeys the flag, as CUDA's does."""
        settings = attn_selector_config._asdict()
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **settings):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, config):
        parallel, scheduler = config.parallel_config, config.scheduler_config
        as_on_a_gpu = parallel.distributed_executor_backend, scheduler.async_scheduling
        super().check_and_update_config(config)
        parallel.distributed_executor_backend, scheduler.async_scheduling = as_on_a_gpu
        parallel.worker_cls = "cpu_worker.Worker"
        config.kernel_config.enable_jit_warmup = False
        config.compilation_config.custom_ops = ["none"]
