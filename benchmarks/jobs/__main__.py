"""Do one tool's job in this folder, and leave its rows and the moment at which it had its answers."""

import importlib
import json
import sys
import time
from pathlib import Path

from benchmarks.common import peak_memory

tool, job = sys.argv[1:]
peak = peak_memory()
_, rows = getattr(importlib.import_module(f"benchmarks.jobs.with_{tool}"), job)(f"{job}.csv")
Path("done.json").write_text(json.dumps([time.time(), peak()]))
if rows:
    importlib.import_module("numpy").save("rows.npy", rows())
