"""What is done with a trained model: load, generate, evaluate, export."""
