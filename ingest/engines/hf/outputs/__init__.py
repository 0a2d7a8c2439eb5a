"""What a model predicts: scores, per-token predictions and greedy continuations.

Takes the last hidden states, and gives lines for a run's tables. Within hf/, it may import forward/.
"""
