"""From files, downloads and Hugging Face data sets to cached tokens."""
