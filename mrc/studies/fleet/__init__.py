"""One system under one trace: how it is laid out, and what is read from its replay."""
