"""From counts to bytes, seconds and dollars. All of it is modelled."""
