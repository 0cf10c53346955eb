# For tests/config/test_config.py: the overrides that each choice cannot be composed without.
task=gdpo: [data=sudoku]
data=prompts: [data.path=prompts.jsonl]
