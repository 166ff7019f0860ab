"""What `analyze` adds for traces of expert weights and decode-time KV."""
