"""`transformers serve`, with continuous batching."""

from paceline_bench.client.routes import openai_routes
from paceline_bench.engines.kind import Kind

KIND = Kind(
    module="transformers.cli.transformers",
    program="transformers",
    arguments="serve {model} --host {host} --port {port} --continuous-batching",
    env={"HF_HUB_DISABLE_UPDATE_CHECK": "1"},
    settings={"dtype": "--dtype {}", "max_model_len": "--max-model-len {}"},
    # It defaults to the checkpoint's bfloat16, which most CPUs emulate, and to a cache that fills the memory.
    args_without_gpu={
        "dtype": "float32",
        "cb_block_size": 32,
        "cb_num_blocks": 1024,
        "cb_max_batch_tokens": 512,
    },
    package="transformers",
    routes=openai_routes("completions", "chat", "transcriptions"),
    lacks=("priorities", "json_schema"),
    # It refuses `ignore_eos`. An EOS id that no token has does the same.
    force_length=lambda length: {"generation_config": '{"eos_token_id": -1}'},
)
