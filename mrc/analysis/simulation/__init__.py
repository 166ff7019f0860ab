"""What `mrc simulate` reports of one fleet."""
