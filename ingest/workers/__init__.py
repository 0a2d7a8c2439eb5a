"""Who computes a run's parts, and how each keeps its device busy.

Takes a `Task` and part numbers, and commits those parts. `placement.py` chooses between this process, a process for
each device and Ray. A `Worker` is one engine, fed by `feeding.py`. It may import engines/ and all that those may.
"""
