"""The import paths that users rely on, and the dotted paths that the choices hold as text."""

import importlib
import inspect
import pkgutil

import pytest
from hydra.utils import get_class

import dragon_exp
from dragon_exp.config.choices import choice_classes

CHOICES = {
    f"{group}={name}": cls
    for group, choices in choice_classes().items()
    for name, cls in choices.items()
    if cls.implementation
}


def assert_public_names_resolve():
    for name in dragon_exp.__all__:
        assert getattr(dragon_exp, name).__name__ == name
        assert not inspect.ismodule(getattr(dragon_exp, name)), name
    assert importlib.import_module("dragon_exp.models.dragon").Dragon.__name__ == "Dragon"
    assert importlib.import_module("dragon_exp.models.gpt").GPT.__name__ == "GPT"
    assert importlib.import_module("dragon_exp.models.contracts").State is dragon_exp.State
    assert get_class("dragon_exp.models.dragon.Dragon") is dragon_exp.models.dragon.Dragon


def test_no_subpackage_hides_a_public_name(lab):
    """Importing a subpackage makes it an attribute of the package, even one named `train`."""
    assert_public_names_resolve()
    sizes = [f"+model.{size}" for size in ("n_layer=1", "n_embd=8", "n_head=2", "n_neurons=16")]
    target = "model._target_=dragon_exp.models.dragon.Dragon"
    run = lab.train("model=custom", target, *sizes, "trainer.max_steps=1")
    assert run.summary["status"] == "finished"
    for module in pkgutil.iter_modules(dragon_exp.__path__):
        if module.name != "__main__":
            importlib.import_module(f"dragon_exp.{module.name}")
    assert_public_names_resolve()


@pytest.mark.parametrize("choice", CHOICES)
def test_the_code_that_a_choice_names_loads(choice):
    cls = CHOICES[choice]
    assert callable(cls().load())
    for path in (getattr(cls, "blank_implementation", ""), *getattr(cls, "callbacks", ())):
        assert not path or callable(pkgutil.resolve_name(path))
