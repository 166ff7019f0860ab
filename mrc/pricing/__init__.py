"""One step time and one bill: from counts to bytes, seconds, joules and dollars. All of it is modelled."""
