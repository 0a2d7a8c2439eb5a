"""Print what the installed vLLM needs, less its CUDA packages and its pin of torch."""

import re
from importlib.metadata import requires

GPU_ONLY = "torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instantt|quack|tokenspeed|humming|apache-tvm|xgrammar"

for line in requires("vllm"):
    if "extra ==" not in line and not re.match(GPU_ONLY, line, re.IGNORECASE):
        print(line)
