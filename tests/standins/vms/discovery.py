"""Checks requests and replies against a Google API's discovery document."""

import json
import re
from functools import cache

_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": float | int,
    "array": list,
    "object": dict,
}
_FORMATS = {
    "google-duration": r"\d+(\.\d{1,9})?s",
    "google-datetime": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)",
}


@cache
def _document(path):
    return json.loads(path.read_text())


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


def problems(path, request, reply=None):
    document = _document(path)
    for method in _methods(document):
        pattern = re.sub(r"\{\w+\}", "[^/:]+", method["flatPath"])
        if method["httpMethod"] == request.method and re.fullmatch(f"/{pattern}", request.path):
            break
    else:
        return [f"no method {request.method} {request.path}"]
    known = {name for name, parameter in method["parameters"].items() if parameter["location"] == "query"}
    found = [f"no parameter {name}" for name in request.query.keys() - known]
    if "request" in method:
        found += _check(document, method["request"], request.json(), "body", sent=True)
    elif request.body:
        found.append("the method takes no body")
    if reply is not None:
        found += _check(document, method["response"], reply, "reply", sent=False)
    return found


def _check(document, schema, value, where, sent):
    if sent and schema.get("readOnly"):
        yield f"{where} is output only"
    schema = document["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if not isinstance(value, _TYPES.get(schema["type"], object)):
        yield f"{where} is no {schema['type']}"
    elif value not in schema.get("enum", [value]):
        yield f"{where} cannot be {value}"
    elif (shape := _FORMATS.get(schema.get("format"))) and not re.fullmatch(shape, value):
        yield f"{where} is no {schema['format']}"
    elif schema["type"] == "array":
        for item in value:
            yield from _check(document, schema["items"], item, f"{where}[]", sent)
    elif schema["type"] == "object":
        for name, item in value.items():
            if inner := schema.get("properties", {}).get(name) or schema.get("additionalProperties"):
                yield from _check(document, inner, item, f"{where}.{name}", sent)
            else:
                yield f"{where} has no field {name}"
