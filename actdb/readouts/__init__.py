"""What a saved vector, probe or dictionary makes of rows: a value for each, a score for many, or their features.

The same code serves SQL, probes, an ingest on its device, and an exported file. Start at `readout.py` or `encoder.py`.
It may import `store` and `_util`. `readout.py` and `pools.py` do without torch.
"""
