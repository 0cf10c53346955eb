# A sample of text when the run ends.
samples: {}
