"""What a run keeps beside its vectors: scores, predictions, continuations and measures.

Takes activations that an engine has read, and gives lines for a run's tables. Both engines use it.
"""
