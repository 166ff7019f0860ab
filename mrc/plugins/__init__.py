"""Code that runs inside an engine. Each module stands alone, and imports nothing of mrc."""
