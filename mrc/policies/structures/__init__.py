"""Ready-made state for policies: queues, a heap and a frequency sketch."""
