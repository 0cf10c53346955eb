"""Look inside a trained Dragon: its neurons, its synapses and its graph."""
