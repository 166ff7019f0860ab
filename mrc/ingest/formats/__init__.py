"""Third stage: one reader per format. Each is imported to test files against it, so none imports Numba at the top."""
