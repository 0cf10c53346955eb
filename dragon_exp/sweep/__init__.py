"""Several runs from one command: multiruns, searches and bundles."""
