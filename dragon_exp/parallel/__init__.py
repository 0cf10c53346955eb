"""Layouts: how one model and one batch are spread over processes."""
