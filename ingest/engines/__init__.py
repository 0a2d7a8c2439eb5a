"""Running a model: a window of a plan goes in, and its rows come out as a `Block`.

`interface.py` says what an engine must do. hf/ and vllm/ are the two engines, and neither imports the other; the
rest serves both. It may import edits/, plans/, models/ and prompts/.
"""
