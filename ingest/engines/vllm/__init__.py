"""The engine that runs a model in vLLM.

Takes a window of prompts and gives its rows, which `recorder.py` picks inside vLLM's own workers. `support.py`
refuses what it cannot do. It may import the shared files of engines/, and never hf/.
"""
