"""What a saved vector or probe makes of rows: a value for each, and one score for an example of many.

The same code serves SQL, probes, an ingest on its device, and an exported file. Start at `readout.py`.
It may import `store` and `_util`. Only `pooling.py` and `module.py` import torch.
"""
