"""`mrc shootout`: spec -> cells -> records, each saved as it finishes -> one table -> standings."""
