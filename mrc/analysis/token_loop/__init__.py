"""What `analyze` and `simulate` add for traces of expert weights and decode-time KV."""
