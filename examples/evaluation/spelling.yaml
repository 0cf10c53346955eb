# spelling.jsonl as a task of lm-evaluation-harness. The path starts at the checkout's root.
task: spelling
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/evaluation/spelling.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list:
  - { metric: acc, aggregation: mean, higher_is_better: true }
  - { metric: acc_norm, aggregation: mean, higher_is_better: true }
