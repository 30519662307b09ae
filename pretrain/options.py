"""Options from flags and from a YAML file, through jsonargparse."""

import inspect
import json
from collections.abc import Callable, Set
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace

from errors import RecipeError


def parse(
    function: Callable[..., None],
    extra: Any = None,
    positional: str | None = None,
    args: list[str] | None = None,
) -> dict[str, Any]:
    """Arguments for `function`: only those that the user gave, because defaults can depend on the model.

    `extra` is a dataclass of further options. `positional` names the parameter that takes bare paths.
    """
    parameters = {
        name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()
    }
    further = {field.name: field.type for field in fields(extra)} if extra else {}
    kinds = parameters | further
    parser = _Parser(
        description=(function.__doc__ or "").partition("\n")[0],
        usage=f"%(prog)s {positional.upper() + ' ' if positional else ''}[--help] [OPTIONS]",
    )
    parser.switches = {f"--{name}" for name, kind in kinds.items() if kind in (bool, bool | Path)}
    parser.add_argument(
        "--config", action=_ConfigFile, help="A YAML file of options. Later flags override it."
    )
    if positional:
        many = get_origin(parameters[positional]) is list
        text = (function.__doc__ or "").partition(f"{positional}: ")[2].partition("\n")[0]
        count: dict[str, Any] = {"nargs": "+"} if many else {}
        parser.add_argument(positional, type=Path, help=text, **count)
    parser.add_function_arguments(function, as_group=False, skip={*further, *filter(None, [positional])})
    if extra:
        parser.add_class_arguments(extra, as_group=False)

    given = parser.parse_args(args, defaults=False).as_dict()
    given.pop("config", None)
    for name, value in given.items():  # jsonargparse lets `max_steps:` through as None.
        if value is None and type(None) not in get_args(kinds[name]):
            raise RecipeError(f"the option {name} has no value: give it one, or leave it out")
    return {name: value.expanduser() if isinstance(value, Path) else value for name, value in given.items()}


class _Parser(ArgumentParser):
    switches: Set[str] = frozenset()

    def add_argument(self, *names: Any, **options: Any) -> Any:
        """A switch needs no value: `--compile` is `--compile true`."""
        if names[0] in self.switches:
            options |= {"nargs": "?", "const": True}
        return super().add_argument(*names, **options)

    def parse_path(self, path: Any, *args: Any, **options: Any) -> Namespace:
        """Read a `--config` file as bytes, because jsonargparse would open it in the locale's encoding."""
        data = Path(path).expanduser().read_bytes()
        try:
            content = yaml.safe_load(data)
        except yaml.YAMLError as error:
            raise RecipeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
        if not isinstance(content, dict):
            raise RecipeError(f"{path} holds no options: it should have lines such as `max_steps: 1000`")
        # Without a comment before it, jsonargparse takes a lone `key:` for a string.
        return self.parse_string("#\n" + data.decode(json.detect_encoding(data)), path, *args, **options)


class _ConfigFile(ActionConfigFile):
    """`--config` names a file. jsonargparse would take any other word for YAML, and fail as bad usage."""

    def __call__(self, parser: Any, namespace: Any, name: Any, option_string: Any = None) -> None:
        try:
            Path(name).expanduser().stat()
            super().__call__(parser, namespace, name, option_string)
        except OSError as error:
            raise RecipeError(f"cannot read {name}: {error.strerror}") from error
