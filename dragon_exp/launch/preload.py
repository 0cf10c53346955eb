"""The fork server imports this first, to speed up its other imports. See `startup_gc`."""

from dragon_exp import startup_gc

startup_gc.starting()
