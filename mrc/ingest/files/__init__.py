"""First stage: inputs as streams of bytes or lines, out of any compression, archive, encoding or log wrapper."""
