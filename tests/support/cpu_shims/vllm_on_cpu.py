"""The `vllm` command for a machine without a GPU. The patch is at the top level, so that spawned children get it."""

import vllm.triton_utils
from vllm.platforms.cpu import CpuPlatform

_check_config = CpuPlatform.check_and_update_config.__func__


def _check_config_without_triton(cls, config):
    had_triton, vllm.triton_utils.HAS_TRITON = vllm.triton_utils.HAS_TRITON, True  # our worker needs none
    try:
        _check_config(cls, config)
    finally:
        vllm.triton_utils.HAS_TRITON = had_triton
    config.parallel_config.distributed_executor_backend = "uni"


CpuPlatform.check_and_update_config = classmethod(_check_config_without_triton)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
