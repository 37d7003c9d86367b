"""`bench load`"""

from typing import Annotated

import typer

SETTINGS = {"context_settings": {"ignore_unknown_options": True}}


def load(words: Annotated[list[str], typer.Argument(metavar="URL [FLAGS]", show_default=False)]) -> None:
    """Send one workload to a running server, with the flags of `vllm bench serve`.

    \b
    Server:   --backend --model --tokenizer --served-model-name --api-key --kind
              --lora-modules --lora-assignment
    Data:     --dataset-name --dataset-path --num-prompts --input-len --output-len
              --ignore-eos --seed, and each data set's own, such as --random-input-len
    Sessions: --think-s --max-think-s --max-output-len --max-context-len
    Load:     --request-rate --burstiness --max-concurrency --ramp-up-strategy
              --ramp-up-start-rps --ramp-up-end-rps --num-warmups --timeout-s
              --duration-s --settle-s
    Sampling: --temperature --top-p --top-k --min-p --extra-body, and the penalties
    Results:  --goodput --metric-percentiles --out --save-result --save-detailed
              --append-result --result-dir --result-filename --label --metadata
    """
    from pathlib import Path

    from paceline_bench.outputs.folders import run_folder
    from paceline_bench.runner.run import exit_status, run_suite
    from paceline_bench.runner.terminal import print_latencies, print_rows
    from paceline_bench.vllm_compat.bench_serve import check_result_file, parse_flags, save_result, suite_for

    options = parse_flags(words)
    check_result_file(options)
    suite = suite_for(options)
    with run_folder(Path(options["out"]) if options.get("out") else None, suite.name) as folder:
        summary = run_suite(suite, folder)
        print_latencies(summary.rows[0])
        print_rows(summary.rows)
        typer.echo(f"Summary: {folder / 'summary.json'}")
        if saved := save_result(options, summary, folder):
            typer.echo(f"Result: {saved}")
    raise typer.Exit(exit_status(summary, strict=True))
