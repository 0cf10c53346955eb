# For tests/config/test_config.py: the overrides that each choice cannot be composed without.
callbacks=choices: [callbacks.choices.path=questions.jsonl]
