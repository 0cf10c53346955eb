"""Each kind of file, read as documents or as tokens."""
