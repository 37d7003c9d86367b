"""Twenty JSON schemas that use different features."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


BOOLEAN, INTEGER, STRING = ({"type": name} for name in ("boolean", "integer", "string"))
SCHEMAS = [
    record(ok=BOOLEAN, size={"enum": ["S", "M"]}),
    {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 2, "maxItems": 3},
    record(box={"$ref": "#/$defs/box"}) | {"$defs": {"box": record(open=BOOLEAN)}},
    {"type": "object"},
    STRING | {"minLength": 2, "maxLength": 5},
    STRING | {"pattern": "^[A-Z]{2}-[0-9]{3}$"},
    STRING | {"format": "date"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    INTEGER | {"multipleOf": 7, "minimum": 10, "maximum": 500},
    {"enum": [None, 1, "é猫", [1], {"a": "b"}]},
    {"const": {"quote": '"\\\n'}},
    {"type": ["string", "null"]},
    {"anyOf": [record(a=INTEGER), record(b=STRING)]},
    {"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, barks=BOOLEAN)]},
    {"allOf": [INTEGER | {"minimum": 5}, {"maximum": 20}]},
    {"type": "array", "prefixItems": [STRING, BOOLEAN], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1},
    record(name=STRING, age=INTEGER) | {"required": ["age"]},
    record(value=BOOLEAN, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(rows={"type": "array", "items": record(id=INTEGER, tags={"type": "array", "items": STRING})}),
]
