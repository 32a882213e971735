"""A program written against a release keeps working: its names import, and its calls still bind."""

import inspect
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

LIST = Path(__file__).with_name("released_names.txt")


def call_problem(function, parameters):
    positional, _, keywords = (part.replace(",", " ").split() for part in parameters.partition("*"))
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*positional, **{name: name for name in keywords})
    except TypeError as error:
        return str(error)
    moved = [
        f"{value} is now {name}" for name, value in bound.arguments.items() if isinstance(value, str) and name != value
    ]
    return ", ".join(moved)


def problems(lines):
    for module, *entries in (line.split() for line in lines if not line.startswith("#")):
        for entry in entries or [""]:
            name, called, parameters = entry.removesuffix(")").partition("(")
            try:
                found = reduce(getattr, filter(None, name.split(".")), import_module(module))
            except (ImportError, AttributeError) as error:
                yield f"{module} {name}: {error}"
                continue
            if called and (problem := call_problem(found, parameters)):
                yield f"{module} {entry}: {problem}"


def test_every_released_name_imports_and_takes_its_arguments():
    # In a process of its own, since some modules prepare the process that imports them.
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stdout + result.stderr[-2000:]


def test_a_lost_name_or_a_changed_call_is_noticed():
    assert not list(problems(["textwrap indent(text,prefix) TextWrapper.wrap(self,text)"]))
    assert len(list(problems(["textwrap outdent indent(text) indent(prefix,text)", "no_such_module"]))) == 4


if __name__ == "__main__":
    import slimecp.trainer  # noqa: F401  (prepares Megatron's import)
    from slimecp.plugins.imports import prepare_imports

    prepare_imports()
    sys.stdout.writelines(f"{problem}\n" for problem in problems(LIST.read_text().splitlines()))
