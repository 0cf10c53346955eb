"""Runs side by side, as tables, charts and a page. Imports no torch."""
