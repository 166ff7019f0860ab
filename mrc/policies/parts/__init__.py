"""Parts that wrap any policy: admission, retention, warm start and prefetch."""
