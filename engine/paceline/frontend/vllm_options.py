"""What becomes of the flags, values and environment variables of vLLM's that are not settings here."""

from typing import Any

from paceline.frontend.params import MAX_BAD_WORDS, MAX_SEQUENCES, MAX_STOPS

# These only tune vLLM's own kernels, memory and processes, or ask for what paceline always does.
IGNORED = frozenset(
    """
    aggregate_engine_logging all2all_backend async_scheduling attention_backend attention_config
    compilation_config cudagraph_capture_sizes cudagraph_metrics data_parallel_rpc_port
    dbo_decode_token_threshold dbo_prefill_token_threshold disable_cascade_attn disable_chunked_mm_input
    disable_custom_all_reduce disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_log_requests distributed_timeout_seconds enable_auto_tool_choice enable_cumem_allocator enable_dbo
    enable_ep_weight_filter enable_eplb enable_flashinfer_autotune enable_mamba_shared_prefix_checkpoint
    enable_prompt_tokens_details enable_request_id_headers eplb_config expert_placement_strategy
    fully_sharded_loras gdn_prefill_backend guided_decoding_backend ir_op_priority kda_decode_backend
    kda_prefill_backend kernel_config linear_backend mamba_backend mamba_block_size mamba_cache_dtype
    mamba_cache_mode mamba_ssm_cache_dtype max_cudagraph_capture_size max_log_len max_long_partial_prefills
    max_num_partial_prefills max_parallel_loading_workers max_seq_len_to_capture mm_encoder_attn_backend
    mm_encoder_tp_mode mm_hasher_algorithm mm_processor_cache_gb mm_processor_cache_type
    mm_shm_cache_max_object_size_mb moe_backend num_scheduler_steps optimization_level performance_mode
    prefix_cache_retention_interval prefix_caching_hash_algo renderer_num_workers replayssm_buffer_len
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
    scheduler_reserve_full_isl skip_mm_profiling specialize_active_lora swap_space trust_request_mm_kwargs
    use_replayssm use_tqdm_on_load watermark
    """.split()  # noqa: SIM905
)

# These would change results, so they are accepted only at the values given.
ONLY_AT: dict[str, tuple[Any, ...]] = {
    "config_format": ("auto", "hf"),
    "data_parallel_backend": ("mp",),
    "decode_context_parallel_size": (1,),
    "kv_offloading_backend": ("native",),
    "lora_dtype": ("auto",),
    "nnodes": (1,),
    "node_rank": (0,),
    "prefill_context_parallel_size": (1,),
    "response_role": ("assistant",),
    "structured_outputs_config": ({"backend": "auto"}, {"backend": "guidance"}, {"backend": "xgrammar"}),
    "tokenizer_mode": ("auto", "hf"),
}

# vLLM's other names for a setting, or for one key of a setting that is JSON.
NAME_ALIASES = {
    "kv_cache_memory": "kv_cache_memory_bytes",  # the abbreviation that vLLM's own log suggests
    "log_level": "logging_level",
    "max_num_queued_reqs": "max_open_sequences",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}

# By setting, vLLM's other spellings of a value.
VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    # These loaders differ in how they read the files, and not in which files.
    "load_format": {
        "hf": "auto",
        "fastsafetensors": "safetensors",
        "instanttensor": "safetensors",
        "runai_streamer": "safetensors",
    },
    "max_model_len": {"auto": None, "-1": None},
    "model_impl": {"vllm": "paceline"},
}

# Each of these variables gives a setting its value, unless a flag does.
VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "allow_runtime_lora_updating",
    "VLLM_API_KEY": "api_key",
    "VLLM_BATCH_INVARIANT": "batch_invariant",
    "VLLM_CPU_KVCACHE_SPACE": "cpu_kvcache_space",
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": "max_body_bytes",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "http_timeout_keep_alive",
    "VLLM_IMAGE_FETCH_TIMEOUT": "image_fetch_timeout",
    "VLLM_LOGGING_LEVEL": "logging_level",
    "VLLM_LOG_STATS_INTERVAL": "log_stats_interval",
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "max_upload_bytes",
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": "max_audio_seconds",
    "VLLM_MAX_IMAGE_PIXELS": "max_image_pixels",
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "max_image_bytes",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "media_url_allow_redirects",
    "VLLM_SERVER_DEV_MODE": "server_dev_mode",
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "skip_model_name_validation",
}

# These choose other weights, other prompts or another source of media, so they stop the start unless they
# are off or have the value given.
UNSUPPORTED_VARIABLES = {
    "VLLM_DP_SIZE": "1",
    "VLLM_MEDIA_CONNECTOR": "http",
    "VLLM_MODEL_REDIRECT_PATH": "",
    "VLLM_SYSTEM_START_DATE": "",
    "VLLM_USE_MODELSCOPE": "",
}
# The same for those that change only what a server does. The limits' values are paceline's own.
UNSUPPORTED_SERVER_VARIABLES = {
    "VLLM_ENABLE_COHERE_API": "",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "",
    "VLLM_LORA_RESOLVER_CACHE_DIR": "",
    "VLLM_LORA_RESOLVER_HF_REPO_LIST": "",
    "VLLM_MAX_COMPLETION_PROMPTS": str(MAX_SEQUENCES),
    "VLLM_MAX_N_SEQUENCES": str(MAX_SEQUENCES),
    "VLLM_MAX_NUM_BAD_WORDS": str(MAX_BAD_WORDS),
    "VLLM_MAX_STOP_STRINGS": str(MAX_STOPS),
}
