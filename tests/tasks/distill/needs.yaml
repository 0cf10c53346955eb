# For tests/config/test_config.py: the overrides that each choice cannot be composed without.
model=dragon_vision: [task=distill]
data=images: [task=distill]
callbacks=artifacts: [task=distill]
