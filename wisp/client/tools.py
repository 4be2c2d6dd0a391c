"""`@tool`: a Python function, as a tool that the model can call."""

import json
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    NoneType: "null",
}


class Tool(Generic[Parameters, Result]):
    """A function, and its entry in a request's `tools`. It can still be called as the function could."""

    def __init__(self, function: Callable[Parameters, Result], declaration: dict[str, Any]) -> None:
        self._function = function
        self.declaration = declaration

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._function(*args, **kwargs)

    def answer(self, arguments: dict[str, Any]) -> dict[str, str]:
        """Run the function, and give what the model is to be told."""
        function: Callable[..., object] = self._function
        try:
            value = function(**arguments)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        if isinstance(value, str):
            return {"result": value}
        try:
            return {"result": json.dumps(value, ensure_ascii=False, default=str)}
        except (TypeError, ValueError):  # it has acted, so this must not read as a failure
            return {"result": repr(value)}


def tool(
    *, trusted: bool, read_only: bool = False, trusted_only: bool | None = None
) -> Callable[[Callable[Parameters, Result]], Tool[Parameters, Result]]:
    """Describe a function to the model by its name, its docstring and its parameters' annotations.

    Its results taint the Session unless it is `trusted`. In a tainted Session it is guarded, unless it is
    `read_only` or has `trusted_only=False`.
    """

    def declare(function: Callable[Parameters, Result]) -> Tool[Parameters, Result]:
        declaration = _describe(function) | {"trusted": trusted, "readOnly": read_only}
        if trusted_only is not None:
            declaration["trustedOnly"] = trusted_only
        return Tool(function, declaration)

    return declare


def _describe(function: Callable[..., object]) -> dict[str, Any]:
    import inspect  # here, since it is slow to load and every command imports this file

    name = function.__name__
    lazy_kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in lazy_kinds):
        raise TypeError(f"{name} must be a plain function: calling it as it is would not run it")
    if not (description := inspect.getdoc(function)):
        raise TypeError(f"{name} needs a docstring, which tells the model what it does")
    properties, required = {}, []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name} must take {parameter.name} as one named argument")
        try:
            properties[parameter.name] = _schema(parameter.annotation)
        except KeyError:
            raise TypeError(f"{name} must annotate {parameter.name} with a type that JSON has") from None
        if parameter.default is parameter.empty:
            required.append(parameter.name)
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"name": name, "description": description, "inputSchema": schema}


def _schema(annotation: Any) -> dict[str, Any]:
    """Raises KeyError for a type that JSON lacks."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return {}
    if origin is Annotated:
        words = " ".join(each for each in inner[1:] if isinstance(each, str))
        return _schema(inner[0]) | ({"description": words} if words else {})
    if origin is Literal:
        return {"enum": list(inner)}
    if origin in (Union, UnionType):
        return {"anyOf": [_schema(each) for each in inner]}
    if origin is list and inner:
        return {"type": "array", "items": _schema(inner[0])}
    if origin is dict and inner:
        return {"type": "object", "additionalProperties": _schema(inner[1])}
    return {"type": _JSON_TYPES[origin or annotation]}
