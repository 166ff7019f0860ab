"""Policies and parts for what a model reads at every token: expert weights and decode-time KV."""
