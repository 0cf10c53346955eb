"""The first module that the fork server imports. Each rank ends the start-up in `fit`."""

from dragon_exp import startup_gc

startup_gc.starting()
