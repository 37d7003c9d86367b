"""Under a model with random weights, every constrained output that ends with "stop" fits its constraint."""

import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from constraint_cases import Case, chained_refs, chained_rules, optional_keys, random_case
from http_client import Server
from scripted import EOS, threaded_server

from paceline.config import EngineConfig
from paceline.engine import start_engine

pytestmark = pytest.mark.slow

ENGINE = {"dtype": "float32", "block_size": 16, "queue_depth": 2, "kv_cache_memory_bytes": 2**26}
QUOTE, COMMA, ZERO, BRACKET, BRACE = 9, 19, 23, 68, 100
CLOSERS = {QUOTE: 4, COMMA: 1, BRACKET: 1, BRACE: 1, EOS: 2}  # so that a random model comes to an end


@pytest.fixture(scope="module")
def server(folder):
    with threaded_server(start_engine(EngineConfig(model=folder, **ENGINE)), folder) as url:
        yield Server(url)


def generate(server, form, **fields):
    """Return the finish reason and the text, or the HTTP status and the error's message."""
    body = {"prompt": "hi", "structured_outputs": form, "seed": 0, "max_tokens": 80, "logit_bias": CLOSERS}
    status, reply, _ = server.fetch("/v1/completions", body | fields)
    if status != 200:
        return status, reply["error"]["message"]
    return reply["choices"][0]["finish_reason"], reply["choices"][0]["text"]


def test_every_output_that_stops_fits(server):
    def outcome(seed):
        rng = random.Random(seed)
        case = random_case(rng)
        ending, text = generate(server, case.form, seed=seed, stop=rng.choice([None] * 7 + ["a"]))
        assert ending != "stop" or case.fits(text), (case, text)
        assert ending != 500 or "does not fit its constraint" in text, (case, text)
        assert ending != 400 or re.search("Unsatisfiable|no text can match", text), (case, text)
        return ending

    with ThreadPoolExecutor(32) as pool:
        endings = Counter(pool.map(outcome, range(200)))
    assert endings["stop"] >= 150, endings  # refusing or failing everything would keep the promise too
    assert endings[500], endings


@pytest.mark.parametrize(
    "form",
    [{"choice": [f"A{index:04}" for index in range(2000)]}, {"json": optional_keys(520)}],
    ids=["2000 choices", "520 optional keys"],
)
def test_wide_constraints_work(server, form):
    ending, text = generate(server, form, logit_bias={QUOTE: 20, BRACE: 10})
    assert ending == "stop" and Case(form).fits(text) and len(text) > 2


def test_a_long_chain_of_refs_works(server):
    form = {"json": chained_refs(1000)}
    ending, text = generate(server, form)
    assert ending == "stop" and Case(form).fits(text)


def test_a_long_chain_of_rules_works(server):
    ending, text = generate(server, {"grammar": chained_rules(3500)})
    assert ending == "stop" and re.fullmatch("x*y", text)


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 1, "exclusiveMaximum": 1.5},
        {"minimum": -0.5, "exclusiveMaximum": 0},
    ],
)
def test_a_model_that_wants_an_excluded_bound_cannot_write_it(server, bounds):
    form = {"json": {"type": "number"} | bounds}
    ending, text = generate(server, form, logit_bias={EOS: 100})
    assert ending == "stop" and Case(form).fits(text)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path"},
        {"type": "string", "maxLength": 2**53 - 1},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "maxItems": 2.0},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        {"$schema": "https://schemas.invalid/ours", "type": "boolean"},
        {"$ref": "#/components/file", "components": {"file": {"type": "string", "format": "binary"}}},
    ],
    ids=json.dumps,
)
def test_annotations_and_the_bounds_of_machine_types_are_accepted(server, schema):
    ending, text = generate(server, {"json": schema})
    assert ending == "stop" and Case({"json": schema}).fits(text), text


def test_a_key_or_a_constant_is_not_mistaken_for_a_keyword(server):
    schema = {"properties": {"uniqueItems": {}}, "const": {"format": "path", "uniqueItems": False}}
    assert json.loads(generate(server, {"json": schema})[1]) == schema["const"]
