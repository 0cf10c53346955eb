"""`task=gdpo`: fine-tuning on rewards, and the prompts and puzzles that it reads."""
