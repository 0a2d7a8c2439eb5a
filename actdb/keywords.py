"""The keywords of each method."""
