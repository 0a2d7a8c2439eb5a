"""What rows say about a model's layers and tokens."""
