"""Rewards as a user would write them. Random tokens earn something, so that tiny runs learn."""

import random


def letters(answer, record, least=1):
    record.pop("prompt")  # nothing that a reward does to its record may reach the next
    return sum(map(str.isalpha, answer)) >= least + record["level"]


class Brevity:
    def __init__(self, noise):
        self.noise = noise

    def __call__(self, answer, record):
        return 1 / (1 + len(answer)) + self.noise * random.random()


def returning(answer, record, value):
    return float(value) if value in ("nan", "inf") else value


def failing(answer, record):
    return record["missing"]
