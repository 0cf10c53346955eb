"""The callbacks that every task shares."""
