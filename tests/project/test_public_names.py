"""What has been released stays. New names may be added to the list; none may leave it."""

import importlib
import inspect
import pkgutil

from support import ROOT, cli

import stepscope
from stepscope import compat

PINNED = ROOT / "tests" / "fixtures" / "public.txt"
COMMANDS = ("run", "report", "summary", "diff", "export", "analyse", "query", "trigger", "watch", "demo")


def parameters(name, function):
    """With its place, where a caller may rely on that."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({each.name}{'' if each.kind > each.POSITIONAL_OR_KEYWORD else f'@{place}'})"


def interface():
    adapters = [
        f"stepscope.compat.{each.name}" for each in pkgutil.iter_modules(compat.__path__) if each.name[0] != "_"
    ]
    for module in map(importlib.import_module, ("stepscope", "stepscope.integrations", *adapters)):
        for name in module.__all__:
            yield (path := f"{module.__name__}.{name}")
            value = getattr(module, name) if module is not stepscope.__dict__.get("integrations") else None
            if inspect.isfunction(value):
                yield from parameters(path, value)
            for member, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
                if method.__module__.startswith("stepscope") and (member == "__init__" or member[0] != "_"):
                    yield from parameters(f"{path}.{member}", method)
    for command in COMMANDS:
        words = cli(command, "--help", env={"COLUMNS": "400"}).stdout.split()
        yield from (f"{command} {word}" for word in words if word[:2] == "--" and word[2:].replace("-", "").isalpha())


def test_every_released_name_argument_and_flag_is_still_there():
    pinned = set(PINNED.read_text().splitlines())
    assert len(pinned) > 300 and pinned - set(interface()) == set()
