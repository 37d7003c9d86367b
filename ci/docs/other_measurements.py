"""Tables of the measurements in results/ that are single files, not runs."""

import json

from ci.docs.blocks import Block
from ci.docs.markdown import markdown_table
from ci.docs.stored_runs import RESULTS
from paceline_bench.results.rows import Provenance
from paceline_bench.table import number, percent

LM_HEADS = {
    "int8": "`int8`",
    "int4": "`int4`",
    "first_quarter": "the first quarter of the vocabulary (not offered)",
}


def calibration_table(block: Block) -> str:
    """`FILE`: the checks of `bench calibrate` that have a figure."""
    stored = json.loads(_text(block))
    run = Provenance.model_validate(stored["run"])
    lines = (
        {"Check": check["name"], "Measured": check["measured"], "Limit": check["limit"]}
        for check in stored["checks"]
        if check["measured"][:1].isdigit()
    )
    return f"{markdown_table(lines)}\n\nOn {run.hardware.short_text}, commit {(run.commit or 'unknown')[:7]}."


def draft_lm_head_table(block: Block) -> str:
    """`FILE`: what ci/measure_draft_lm_head.py printed."""
    texts = json.loads(_text(block))["texts"]
    return markdown_table(
        {"LM head": label} | {name: percent(text["kept"][head]) for name, text in texts.items()}
        for head, label in LM_HEADS.items()
    )


def sleep_table(block: Block) -> str:
    """`FILE`: the lines that ci/measure_sleep.py printed, one for each sleep in turn."""
    sleeps = map(json.loads, _text(block).splitlines())
    return markdown_table(
        {
            "Level": str(each["level"]),
            "Awake (GiB)": number(each["awake_gib"]),
            "Asleep (GiB)": number(each["asleep_gib"]),
            "`sleep` (s)": f"{each['sleep_s']:.2f}",
            "`wake_up` (s)": f"{each['wake_s']:.2f}",
            "Update (s)": f"{each['update_s']:.2f}" if each["update_s"] else "",
        }
        for each in sleeps
    )


def overlap_table(block: Block) -> str:
    """`FILE`: the lines that ci/measure_overlap.py printed."""
    steps = [json.loads(line) for line in _text(block).splitlines()]
    table = markdown_table(
        {
            "Decoding requests × context": f"{each['decodes']:,} × {each['context']:,}",
            "Prompt tokens": f"{each['prompt_tokens']:,}",
            "Whole (µs)": number(each["whole"]),
            "Overlapped (µs)": number(each["overlapped"]),
            "Speed ratio": f"{each['whole'] / each['overlapped']:.2f}×",
        }
        for each in steps
    )
    return f"{table}\n\nOn an {steps[0]['gpu']}."


def soak_table(block: Block) -> str:
    """`FILE`: the report of `python -m ci.soak --json`. The helpers' line is the one that grew most."""
    report = json.loads(_text(block))
    sizes, growth = report["memory_mib"][-1], report["growth_mib"]
    helpers = [name for name in growth if name.startswith("helper") and name in sizes]
    labels = {name: name for name in growth if not name.startswith("helper")}
    labels[max(helpers, key=growth.get)] = f"the helper that grew most, of {len(helpers)}"
    table = markdown_table(
        {"Memory of": label, "At the end (MiB)": number(sizes[name]), "Trend (MiB)": f"{growth[name]:+.1f}"}
        for name, label in labels.items()
    )
    requests, updates = sum(report["requests"].values()), report["trainer"]["update_weights"]
    return (
        f"{table}\n\n{report['settings']['minutes']:g} minutes, {requests:,} requests and {updates} weight "
        f"updates, at commit {report['commit'][:7]}. Failed checks: {', '.join(report['faults']) or 'none'}."
    )


def _text(block: Block) -> str:
    return (RESULTS / block.declaration.strip()).read_text(encoding="utf-8")
