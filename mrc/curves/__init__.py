"""One-pass algorithms: reuse distances and times, the LRU curve and the optimum."""
