# Accuracy on multiple-choice questions, at each validation. Set callbacks.choices.path.
defaults:
  - default

choices: {}
