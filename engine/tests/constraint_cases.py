"""Seeded generators of JSON schemas, regular expressions and choices, each with an independent oracle."""

import json
import re
from dataclasses import dataclass

import jsonschema

LETTERS = 'ab Z0-/"\\\n\té猫🙂'
KEYS = ["a", "b", "type", "format", "minimum", 'q"', "é", ""]
BOUNDS = [-100, -1.5, -1, -0.5, 0, 0.25, 0.5, 1, 1.5, 7, 99.75, 10**6]
HUGE_BOUNDS = [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-3.4e38, 3.4e38), (2**53, 2**53 + 9)]


@dataclass
class Case:
    form: dict  # the request's structured_outputs

    def fits(self, text):
        if "regex" in self.form:
            return bool(re.fullmatch(self.form["regex"], text, re.ASCII))
        if "choice" in self.form:
            return text in self.form["choice"]
        formats = jsonschema.FormatChecker(["date", "ipv4"])
        return jsonschema.Draft202012Validator(self.form["json"], format_checker=formats).is_valid(
            json.loads(text)
        )


def random_case(rng, depth=2, width=3):
    kind = rng.choice(["json", "json", "json", "regex", "choice"])
    if kind == "regex":
        return Case({"regex": random_regex(rng, depth + 1)})
    if kind == "choice":
        return Case({"choice": [random_text(rng) for _ in range(rng.randint(1, 3 * width))]})
    shared = random_schema(rng, 1, width, may_refer=False)
    return Case({"json": random_schema(rng, depth, width) | {"$defs": {"shared": shared}}})


def random_text(rng):
    return "".join(rng.choices(LETTERS, k=rng.randint(0, 4)))


def random_regex(rng, depth):
    if not depth:
        classes = [r"\d", r"\w", r"\W", ".", "[a-f]", "[^a-z]", r"[é猫\]-]"]
        return rng.choice([*classes, *(re.escape(each) for each in 'ab/"\\.é🙂')])
    parts = [random_regex(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    return f"(?:{rng.choice(['', '|']).join(parts)}){rng.choice(['', '', '?', '{2}', '{1,3}', '*', '+'])}"


def random_schema(rng, depth, width, may_refer=True):
    def inner():
        return random_schema(rng, rng.randrange(depth), width, may_refer)

    def several():
        return [inner() for _ in range(rng.randint(1, width))]

    kinds = ["number", "number", "string", "enum", "simple", *["$ref"] * may_refer]
    match rng.choice(["object", "object", "array", "tuple", "anyOf", "oneOf", "allOf"] if depth else kinds):
        case "number":
            return _number(rng)
        case "string":
            return _string(rng)
        case "enum":
            values = [None, True, 0, -2.5, 2**53, random_text(rng), [1, "a"], {"format": "path"}]
            return {"enum": rng.sample(values, rng.randint(1, 3))}
        case "simple":
            return {"type": rng.sample(["null", "boolean", "integer"], rng.randint(1, 2))}
        case "$ref":
            return {"$ref": "#/$defs/shared"}
        case "object":
            properties = dict(zip(rng.sample(KEYS, len(KEYS)), several(), strict=False))
            required = [key for key in properties if rng.random() < 0.6]
            others = rng.choice([False, False, inner()])
            schema = {"properties": properties, "required": required, "additionalProperties": others}
            return {"type": "object"} | schema
        case "array":
            return {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 3}
        case "tuple":
            return {"type": "array", "prefixItems": several(), "items": False, "minItems": 1}
        case "allOf":
            return {"allOf": [_number(rng), {"exclusiveMinimum": rng.choice(BOUNDS[:6])}]}
        case union:
            return {union: several()}


def _number(rng):
    low, high = rng.choice(HUGE_BOUNDS) if rng.random() < 0.2 else sorted(rng.sample(BOUNDS, 2))
    schema = {"type": rng.choice(["number", "integer"])}
    schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    return schema | rng.choice([{}, {}, {}, {"multipleOf": 3}])


def _string(rng):
    return {"type": "string"} | rng.choice(
        [
            {"minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
            {"pattern": "^[a-f]{2}-[0-9]+$"},
            {"pattern": "x", "maxLength": 3},
            {"format": rng.choice(["date", "ipv4", "path"])},
        ]
    )


def chained_refs(length):
    """Arrays nested `length` deep, each level a $ref to the next."""
    levels = {
        f"level{index}": {"type": "array", "maxItems": 1, "items": {"$ref": f"#/$defs/level{index + 1}"}}
        for index in range(length)
    }
    return {"$ref": "#/$defs/level0", "$defs": levels | {f"level{length}": {"type": "null"}}}


def chained_rules(length):
    """A Lark grammar of up to `length` times "x" and then "y", each rule naming the next."""
    rules = "".join(f'r{index}: "x" r{index + 1} | "y"\n' for index in range(length))
    return f'start: r0\n{rules}r{length}: "y"'


def optional_keys(count):
    properties = {f"key{index}": {"type": "boolean"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}
