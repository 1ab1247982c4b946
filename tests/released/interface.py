"""Lists the public interface as named facts, and says which facts of a release no longer hold."""

import inspect
import re
from argparse import SUPPRESS, ArgumentParser
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path

from django.apps import apps
from django.contrib.auth.management import _get_all_permissions
from django.core.management import load_command_class
from django.urls import URLResolver, get_resolver
from drf_spectacular.generators import SchemaGenerator

import agentflow
from agentflow.agents.retriever import Retrieval
from agentflow.conf import DEFAULTS
from agentflow.graph.nodes import Node
from agentflow.graph.policies import Failure
from tests.released.reading import MEMBERS

PACKAGE = Path(agentflow.__file__).parent
MODULES = ("", ".agents", ".reviews", ".runs", ".signals", ".testing")
NODE_OPTIONS = "approval aliases retry timeout on_error optional atomic cost queue takes gives"
ATTRIBUTES = {
    "InvalidState": "key",
    "MissingInput": "key",
    "InvalidAnswer": "fields",
    "ThreadBusy": "run",
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def main():
    parts = (_python, _models, _settings, _urls, _http, _command, _reference)
    return dict(sorted((fact for part in parts for fact in part()), key=lambda fact: fact[0]))


def broken(released, today):
    """A line for each released fact that today's code does not keep."""
    faults = []
    for name, then in released.items():
        if name not in today:
            faults.append(f"{name} is gone")
        elif not _keeps(name, then, today[name]):
            faults.append(f"{name} was {then}, and is {today[name]}")
    return faults


def _keeps(name, then, now):
    if name.startswith("call "):
        return _takes_the_same_calls(then, now)
    if name.endswith(" requires"):
        return set(now) <= set(then)
    if name.endswith((" choices", " bases")):
        return set(now) >= set(then)
    return now == then


def _takes_the_same_calls(then, now):
    """Each parameter is `[name, kind]`, followed by its default if it has one."""
    by_name, kinds = {one[0]: one for one in now}, {one[1] for one in now}
    for place, (name, kind, *default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                return False
            continue
        new = next(iter(now[place:]), None) if kind in POSITIONAL else by_name.get(name)
        if (
            not new
            or new[0] != name
            or new[1] not in (kind, "POSITIONAL_OR_KEYWORD")
            or (default and new[2:] != default)
        ):
            return False
    known = {one[0] for one in then}
    return all(name in known or default or kind.startswith("VAR_") for name, kind, *default in now)


def signature(function):
    def default(value):
        return [] if value is inspect.Parameter.empty else [re.sub(r" at 0x\w+", "", repr(value))]

    found = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, *default(one.default)] for one in found if not one.name.startswith("_")]


def _python():
    for module in (import_module(f"agentflow{name}") for name in MODULES):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from _describe("agentflow.engine.shift.work", import_module("agentflow.engine.shift").work)
    for handed_out in (Failure, Retrieval):
        yield from ((f"member {handed_out.__name__}.{field.name}", True) for field in fields(handed_out))
    for field in fields(Node):
        if field.name in NODE_OPTIONS.split():
            yield (
                f"node option {field.name}",
                repr(field.default_factory() if field.default is MISSING else field.default),
            )
    for name, attribute in ATTRIBUTES.items():
        if hasattr(getattr(agentflow, name)({}), attribute):
            yield f"member agentflow.{name}.{attribute}", True


def _describe(path, value):
    yield f"name {path}", value if isinstance(value, str) else True
    if inspect.isfunction(value):
        yield f"call {path}", signature(value)
    if not inspect.isclass(value):
        return
    if issubclass(value, BaseException):
        yield f"error {path} bases", [base.__name__ for base in value.__mro__[1:-1] if base.__name__ != "Pause"]
    if inspect.isfunction(value.__init__) and value is not agentflow.Context:
        yield f"call {path}", signature(value)
    ours = [base for base in value.__mro__ if base.__module__.startswith("agentflow")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in (name for name in names if not name.startswith("_")):
        yield f"member {path}.{name}", True
        if inspect.isroutine(member := getattr(value, name, None)):
            yield f"call {path}.{name}", signature(member)


def _models():
    yield from ((f"name agentflow.models.{name}", True) for name in import_module("agentflow.models").__all__)
    for model in apps.get_app_config("agentflow").get_models():
        for name in MEMBERS.get(model.__name__, "").split():
            if hasattr(model, name):
                yield f"member {model.__name__}.{name}", True
        for field in model._meta.concrete_fields:
            if field.choices and field.name in MEMBERS.get(model.__name__, "").split():
                yield f"member {model.__name__}.{field.name} choices", [value for value, _ in field.choices]
        yield from ((f"permission {codename}", True) for codename, _ in _get_all_permissions(model._meta))


def _settings():
    yield from ((f"setting {name}", default) for name, default in DEFAULTS.items())
    for source in PACKAGE.rglob("*.py"):
        yield from ((f"check {id}", True) for id in re.findall(r'"(agentflow\.[EW]\d{3})"', source.read_text()))


def _urls(resolver=None, route="", namespace=""):
    for one in (resolver or get_resolver()).url_patterns:
        if isinstance(one, URLResolver):
            yield from _urls(one, f"{route}{one.pattern}", f"{one.namespace}:" if one.namespace else namespace)
        elif one.name and f"{namespace}{one.name}".startswith(("agentflow:", "admin:agentflow_")):
            yield f"url {namespace}{one.name}", f"{route}{one.pattern}"


def _shape(schema):
    """A value's type, with a component by its name."""
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if parts := schema.get("allOf") or schema.get("oneOf"):
        return " or ".join(map(_shape, parts))
    return f"list of {_shape(schema['items'])}" if "items" in schema else schema.get("type", "any")


def _http():
    schema = SchemaGenerator().get_schema(public=True)
    inputs = set()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items() if path.startswith("/agentflow/") else ():
            route, parameters = f"http {method.upper()} {path}", operation.get("parameters", [])
            yield route, operation["operationId"]
            yield (
                f"{route} permission choices",
                re.findall(r"`agentflow\.(\w+)`", operation["description"].partition("Permission:")[2]),
            )
            yield from ((f"{route} {one['in']} {one['name']}", _shape(one["schema"])) for one in parameters)
            body = operation.get("requestBody", {})
            required = [one["name"] for one in parameters if one.get("required")]
            yield f"{route} requires", required + ["a body"] * body.get("required", False)
            for media, content in body.get("content", {}).items():
                inputs.add(_shape(content["schema"]))
                yield f"{route} takes {media}", _shape(content["schema"])
            for status, response in operation["responses"].items():
                for media, content in response.get("content", {}).items() if status < "400" else ():
                    yield f"{route} gives {status} {media}", _shape(content["schema"])
    for name, component in schema["components"]["schemas"].items():
        if name.startswith("Agentflow"):
            for field, shape in component.get("properties", {}).items():
                yield f"http {name}.{field}", _shape(shape) + (f" = {shape['default']}" if "default" in shape else "")
            if "enum" in component:
                yield f"http {name} choices", component["enum"]
            if name in inputs:
                yield f"http {name} requires", component.get("required", [])


def _command():
    parser = ArgumentParser()
    load_command_class("agentflow", "agentflow").add_arguments(parser)
    for subcommand, own in parser._subparsers._group_actions[0].choices.items():
        actions = [action for action in own._actions if action.default is not SUPPRESS]
        name = f"command {subcommand}"
        yield f"{name} requires", [(one.option_strings or [one.dest])[0] for one in actions if one.required]
        for action in actions:
            for flag in action.option_strings or [action.dest]:
                yield f"{name} {flag}", {"default": action.default, "takes a value": action.nargs != 0}
                if action.choices:
                    yield f"{name} {flag} choices", list(action.choices)


def _reference():
    """Names that are only strings in the code, such as event kinds and error codes, at least stay in the reference."""
    for page in (PACKAGE.parent / "docs/reference").glob("*.md"):
        for span in re.findall(r"`([^`\n]+)`", page.read_text()):
            if name := re.fullmatch(r'"?([a-z][a-z_]+)"?', span):
                yield f"documented {name[1]}", True
