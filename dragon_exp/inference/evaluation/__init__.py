"""What `eval` measures: the loss, the loss by position, and scores on questions and tasks."""
