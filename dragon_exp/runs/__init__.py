"""The run folder and its records. Imports no torch."""
