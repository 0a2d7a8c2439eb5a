"""Forward passes: packing or padding sequences, attention over a prefix tree, edits, and faster kernels.

Takes token ids, edits and readers, and hands each reader the activations of its tokens. Start at `passes.py`.
`replay.py` lets a sweep skip the layers below its edit. This package imports nothing else from hf/.
"""
