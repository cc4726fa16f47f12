"""Released names and signatures keep working.

After adding some, run `python tests/test_public_names.py`. It rewrites the snapshot of names, which the API
reference follows, and that of the command line.
"""

import argparse
import ast
import importlib
import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from graph.kann_files import every_operator

import gradkiln as gk
from gradkiln.cli import make_parser
from gradkiln.tensors.scope import Scope

SNAPSHOT = Path(__file__).with_name("public_names.txt")
COMMANDS = Path(__file__).with_name("command_line.txt")
NEED_EXTRAS = ("onnx", "tflite")
Parameter = inspect.Parameter
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# Members that other modules of the package call, and that users are not promised.
INTERNAL = {
    "gradkiln.graph.Graph": {*vars(Scope), "add_variable", "fed_node", "node", "nodes", "position_of", "read_variable"}
    | {"set_name", "settle", "variable_names", "with_variables", "write_variable"},
    "gradkiln.kann.Model": {"describe_nodes"},
}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("gradkiln")


def public_objects(module=gk):
    """Every name in an `__all__`, and the attributes of those that are our classes, where they first appear."""
    found = {}
    for name in module.__all__:
        value = found[f"{module.__name__}.{name}"] = getattr(module, name)
        if inspect.ismodule(value):
            found |= public_objects(value)
    if module is not gk:
        return found
    for extra in filter(importlib.util.find_spec, NEED_EXTRAS):
        found |= {f"gradkiln.{extra}": getattr(gk, extra), **public_objects(getattr(gk, extra))}
    classes = {name: value for name, value in found.items() if inspect.isclass(value) and is_ours(value)}
    for name, class_ in classes.items():
        inherited = {member for base in class_.__mro__[1:] if base in classes.values() for member in dir(base)}
        inherited |= INTERNAL.get(name, set())
        own = {member for base in class_.__mro__ if is_ours(base) for member in vars(base)}
        members = [member for member in own - inherited if member[0] != "_" and hasattr(class_, member)]
        found |= {f"{name}.{member}": getattr(class_, member) for member in members}
    return found


def signature_of(value):
    """Without annotations, and with `...` for a default that is no literal. Empty for what is not our callable."""
    made_by_the_library = any(value is class_ for class_ in (gk.Compiled, gk.graph.Function, gk.kann.Model)) or (
        inspect.isclass(value) and issubclass(value, BaseException)
    )
    if not (callable(value) and is_ours(value)) or made_by_the_library:
        return ""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        try:
            default = default if default is Parameter.empty else ast.literal_eval(repr(default))
        except (SyntaxError, ValueError):
            default = ...
        parameters.append(parameter.replace(annotation=Parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def keeps_working(old, new):
    """Whether every call that fits the old signature means the same in the new one."""
    if not old or not new:
        return not old
    before, after = (
        list(inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters.values()) for text in (old, new)
    )
    positional = [parameter for parameter in before if parameter.kind in BY_POSITION]
    return (
        after[: len(positional)] == positional
        and all(parameter in after for parameter in before)
        and all(added.default is not Parameter.empty for added in after if added not in before)
    )


def test_no_released_name_or_parameter_is_removed_or_changed():
    current, faults = public_objects(), []
    for line in SNAPSHOT.read_text("utf-8").splitlines():
        name, bracket, rest = line.partition("(")
        if (extra := [*name.split("."), ""][1]) in NEED_EXTRAS and not importlib.util.find_spec(extra):
            continue
        if name not in current:
            faults.append(f"{name} is gone")
        elif not keeps_working(bracket + rest, signature_of(current[name])):
            faults.append(f"{line} is now {signature_of(current[name]) or 'not callable'}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("(x, axis=0, *, keep=False)", True),
        ("(x, axis=0, order=1, *, out=None, keep=False)", True),
        ("(x, axis=1, *, keep=False)", False),
        ("(x, dim=0, *, keep=False)", False),
        ("(x, order=1, axis=0, *, keep=False)", False),
        ("(x, axis=0)", False),
        ("(x, axis=0, *, keep=False, needed)", False),
        ("(x, /, axis=0, *, keep=False)", False),
        ("", False),
    ],
)
def test_what_counts_as_a_change(new, works):
    assert keeps_working("(x, axis=0, *, keep=False)", new) == works


def command_line(parser):
    """A line for each argument of each command: all that a script which passes it relies on."""
    for position, action in enumerate(parser._actions):
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_line(command)
        elif action.dest != "help":
            form = "flag" if action.nargs == 0 else (action.type or str).__name__
            notes = "required" if action.required else f"default {action.default!r}"
            for name in action.option_strings or [f"argument {position}"]:
                spellings = [f"{name} {choice}" for choice in action.choices or ()] or [name]
                yield from (f"{parser.prog} {spelling}: {form}, {notes}" for spelling in spellings)
    yield parser.prog


def test_no_released_command_or_option_is_removed_or_changed():
    released, current = set(COMMANDS.read_text("utf-8").splitlines()), set(command_line(make_parser()))
    assert released <= current
    commands = tuple(f"{line} " for line in released if ":" not in line and " " in line)
    assert not [line for line in current - released if line.startswith(commands) and line.endswith("required")]


def test_options_cannot_be_abbreviated():
    with pytest.raises(SystemExit):
        make_parser().parse_args(["demo", "--epo", "1"])


def test_results_keep_their_attributes(tmp_path):
    """Those of instances, and of classes that only functions return, which the snapshot does not see."""
    pytest.importorskip("scipy"), pytest.importorskip("onnx")
    gk.onnx.save(gk.sin, gk.ones(1), path=tmp_path / "model")
    (tmp_path / "kann").write_bytes(every_operator())
    results = [
        (gk.History(), "best_epoch step_seconds stopped"),
        (gk.minimize(gk.square, 1.0, jit=False), "fun message nit success x"),
        (gk.least_squares(gk.sin, 1.0, jit=False), "cost covariance fun jac message nfev standard_errors success x"),
        (gk.export_c(gk.sin, 1.0, path=tmp_path), "files load_state prefix prototypes state_bytes workspace_bytes"),
        (gk.graph.Graph(), "variables"),
        (gk.graph.Session(), "compile_count graph"),
        (gk.onnx.load(tmp_path / "model"), "inputs outputs"),
        (gk.kann.load(tmp_path / "kann"), "pca"),
    ]
    assert [name for result, names in results for name in names.split() if not hasattr(result, name)] == []


def test_public_functions_and_classes_have_docstrings():
    objects = public_objects()
    in_modules = {name: value for name, value in objects.items() if name.rpartition(".")[0] in sys.modules}
    assert [name for name, value in in_modules.items() if callable(value) and not value.__doc__] == []


def test_importing_is_light_and_help_needs_no_extra():
    script = """
import sys
sys.modules["onnx"] = sys.modules["scipy"] = sys.modules["matplotlib"] = sys.modules["mpi4py"] = None
import gradkiln
heavy = {"gradkiln.nn", "gradkiln.compiler.pipeline", "optree", "safetensors", "subprocess", "tqdm"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
import inspect
inspect.getmembers(gradkiln)
from gradkiln import *
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("name", "advice"), [("randn", "gk.random.normal"), ("long", "gk.int64"), ("zzz", "'zzz'$")])
def test_a_name_from_another_library_gets_its_translation(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(gk, name)


if __name__ == "__main__":
    list(map(importlib.import_module, NEED_EXTRAS))  # Without them the snapshot would lose those names.
    lines = [f"{name}{signature_of(value)}\n" for name, value in sorted(public_objects().items())]
    SNAPSHOT.write_text("".join(lines), "utf-8")
    COMMANDS.write_text("".join(f"{line}\n" for line in sorted(command_line(make_parser()))), "utf-8")
