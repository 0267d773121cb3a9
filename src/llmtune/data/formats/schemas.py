"""Reads a record's tools into the JSON schemas that a server's clients send."""

import json
import re
from typing import Any

from llmtune.data.formats.values import as_list
from llmtune.data.readers.records import parse_field
from llmtune.errors import UsageError

Tool = dict[str, Any]

_JSON_TYPES = {
    **dict.fromkeys(("str", "string"), "string"),
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}
_PARAMETERS = ("input_schema", "inputSchema", "arguments")
_PYTHON_TYPE = re.compile(r"(?:optional\[)?(\w*)(?:\[(.*)\])?")


def read_tools(value: Any) -> list[Tool]:
    if isinstance(value, str) and value.strip():
        value = parse_field(value, "tools")
    return list(map(_read_tool, [value] if isinstance(value, dict) else as_list(value or [], "tools")))


def _read_tool(tool: Any) -> Tool:
    if isinstance(tool, str) and tool.lstrip().startswith("{"):
        tool = parse_field(tool, "tools")
    if not isinstance(tool, dict):
        raise UsageError(f"the field 'tools' must hold JSON schemas, not {json.dumps(tool, default=str)}.")
    if "name" in tool or "type" not in tool:  # ShareGPT lists bare functions
        function = {
            "parameters" if key in _PARAMETERS and "parameters" not in tool else key: value
            for key, value in tool.items()
            if key != "type" and value is not None
        }
        tool = {"type": "function", "function": tool.get("function", function)}
    function = tool.get("function")
    if not (isinstance(function, dict) and isinstance(parameters := function.get("parameters"), dict)):
        return tool
    if parameters and all(map(_is_parameter, parameters.values())):  # xLAM has no object around them
        required = [name for name, parameter in parameters.items() if _is_required(parameter)]
        parameters = {"type": "dict", "properties": parameters, "required": required}
    if parameters.get("type") != "dict":
        return tool
    return tool | {"function": function | {"parameters": _with_json_types(parameters)}}


def _is_parameter(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type", value.get("description")), str)


def _is_required(parameter: dict[str, Any]) -> bool:
    is_optional = "default" in parameter or "optional" in parameter.get("type", "").lower()
    return bool(parameter.get("required", not is_optional))


def _with_json_types(schema: Any) -> Any:
    """Rewrites Python's types, such as `List[int], optional`. One that JSON lacks is passed as a string."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if key != "required" or isinstance(value, list)}
    if isinstance(python_type := schema.get("type"), str):
        name, inner = _PYTHON_TYPE.findall(python_type.strip().lower())[0]
        if name == "union":
            return _with_json_types(schema | {"type": inner})
        schema["type"] = _JSON_TYPES.get(name, "string")
        if inner and schema["type"] == "array":
            schema.setdefault("items", {"type": inner})
    if "items" in schema:
        schema["items"] = _with_json_types(schema["items"])
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: _with_json_types(value) for key, value in properties.items()}
    return schema
