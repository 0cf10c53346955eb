"""What happens around a step, the same on every layout."""
