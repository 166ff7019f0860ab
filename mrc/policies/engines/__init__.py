"""The rules of real inference engines."""
