"""The built-in tasks. Each folder is a plug-in, listed in `config/choices.py`."""
