"""The tensors and state in a checkpoint, written and read on any layout."""
