"""The `actdb` command."""
