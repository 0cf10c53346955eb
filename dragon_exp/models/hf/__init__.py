"""Causal language models from Hugging Face transformers, with LoRA from peft."""
