"""A Griffe extension that shows the package to mkdocstrings as users import it.

Many functions come from factories, `Tensor` gets its methods on import, and the function `gradkiln.array` hides the
package of that name. A reading of the source sees none of that, so the tree is rebuilt from the objects themselves.
"""

import importlib
import inspect

import griffe

import gradkiln


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("gradkiln")


def docstring(value):
    text = inspect.getdoc(value)
    return griffe.Docstring(text) if text else None


def function(name, value):
    parameters = griffe.Parameters()
    for parameter in inspect.signature(value).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        kind = griffe.ParameterKind[parameter.kind.name.lower()]
        parameters.add(griffe.Parameter(parameter.name, kind=kind, default=default))
    return griffe.Function(name, parameters=parameters, docstring=docstring(value))


def class_(name, value):
    """With its own members and those of private bases. `forward` is left to the class's docstring."""
    result = griffe.Class(name, docstring=docstring(value))
    if not issubclass(value, BaseException):
        result.set_member("__init__", function("__init__", value))
    shared = (gradkiln.Tensor, gradkiln.nn.Module, gradkiln.optim.Optimizer, gradkiln.optim.lr_scheduler.LRScheduler)
    inherited = {member for base in value.__mro__[1:] if base in shared for member in dir(base)}
    own = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
    for member in own - inherited:
        if not member.startswith("_"):
            result.set_member(member, describe(member, getattr(value, member)))
    return result


def describe(name, value):
    if callable(value) and is_ours(value):
        return class_(name, value) if inspect.isclass(value) else function(name, value)
    return griffe.Attribute(name, docstring=docstring(value) if isinstance(value, property) else None)


def fill(target, module):
    target.members.clear()
    target.exports = list(module.__all__)
    for name in dir(gradkiln) if module is gradkiln else module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            target.set_member(name, fill(griffe.Module(name, docstring=docstring(value)), value))
        else:
            target.set_member(name, describe(name, value))
    return target


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg, **_):
        fill(pkg, importlib.import_module(pkg.name))
