"""The `plan` command: sizes, memory and traffic before a launch."""
