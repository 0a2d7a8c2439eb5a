"""The entry point. It does nothing unless asked, so that it cannot take over a machine with a GPU."""

import os


def choose():
    return "actdb_cpu_platform.TorchCpuPlatform" if os.environ.get("ACTDB_VLLM_ON_CPU") == "1" else None
