"""What a cache or a fleet would hit and cost."""
