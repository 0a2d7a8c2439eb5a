"""What a release has promised: a store in each format, and the public surface."""
