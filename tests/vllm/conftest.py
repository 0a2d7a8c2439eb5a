"""Run by `make test-vllm`, in an environment of its own. Without vLLM these tests fail; they never skip."""

import os

os.environ |= {
    "ACTDB_VLLM_ON_CPU": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
