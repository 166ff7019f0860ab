"""`mrc compare`: two logs or scrapes side by side, and why their hits differ."""
