"""A Dragon's memory systems, one a file. `base.py` has the contract that they follow."""
