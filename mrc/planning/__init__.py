"""`mrc plan`: the cheapest fleet that meets a target, how far to trust it, and how to deploy it."""
