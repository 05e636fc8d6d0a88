PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", None, 1.5]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
_NODE = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^[a-f]{3}$"},
        "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "boolean"}]},
    },
    "required": ["id", "next"],
    "additionalProperties": False,
}
TREE = {"$defs": {"node": _NODE}, **_NODE}
