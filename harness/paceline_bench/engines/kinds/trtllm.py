"""TensorRT-LLM's `trtllm-serve`."""

from paceline_bench.engines.kind import Kind, describe_from, ignore_eos_and_keep_special_tokens

KIND = Kind(
    program="trtllm-serve",
    arguments="{model} --host {host} --port {port}",
    docker_arguments="{image} trtllm-serve",  # The image's entrypoint sets the library path.
    settings={
        "max_model_len": "--max_seq_len {}",
        "tensor_parallel_size": "--tp_size {}",
        "enable_prefix_caching": {True: "", False: "--extra_llm_api_options {scratch}/no-reuse.yaml"},
    },
    files={"no-reuse.yaml": "kv_cache_config:\n  enable_block_reuse: false\n"},
    keeps_underscores=True,
    needs_gpu=True,
    token_ids=True,
    force_length=ignore_eos_and_keep_special_tokens,
    describe=describe_from("/version", version="version"),
)
