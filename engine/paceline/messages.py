"""The plain data that passes between a front end and the engine core."""

from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort", "error"]
Refusal = Literal["not_serving", "adapter_changed"]  # why the engine did not start a valid request
PauseMode = Literal["abort", "wait", "keep"]  # what a pause does with the open requests
MemoryTag = Literal["weights", "kv_cache"]  # the parts of the memory that wake up separately

MAX_LOGIT_BIASES = 1024  # for one request; the sampler keeps them in a fixed buffer
MAX_VIDEO_TIME = 2**15  # of a prompt's videos together, in M-RoPE's positions; the RoPE table has room for it


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How one sequence picks its tokens. Temperature 0 is greedy; top_k 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # In [0, 2**63). The front end mixes the choice's index in, and draws one when the user gave none.
    seed: int = 0
    # How many of the likeliest tokens to report beside each output or prompt token; None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Grammar(Struct, frozen=True):
    """An llguidance grammar, and the vocabulary that it is matched against."""

    source: str
    tokenizer_file: str
    vocab_size: int
    eos_ids: tuple[int, ...]


class LogitsProcessors(Struct, frozen=True, omit_defaults=True):
    """What changes one sequence's logits before it samples."""

    # These four are applied by the sampler, in float32.
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    # These seven make up a token mask, in core/token_masks/.
    min_tokens: int = 0  # no stop token until the output is this long
    bad_words: list[list[int]] = []  # runs of tokens that the output may not complete
    banned_first: list[int] = []  # tokens that the output may not start with
    forced_last: list[int] = []  # stop tokens, one of which is the last of an output that reaches max_tokens
    no_repeat_ngram_size: int = 0  # no run of this many tokens may occur twice, in the prompt and the output
    allowed_token_ids: list[int] = []
    grammar: Grammar | None = None
    # Python callables, each from (prompt ids, output ids, logits) to logits.
    processors: tuple[Any, ...] = ()


class Media(Struct, frozen=True):
    """One input to the model's encoder: an image or a tile, frames of a video, a window of audio, or text."""

    key: bytes  # a collision-resistant hash of all that decides its embeddings and their positions
    # Its embeddings replace `length` prompt tokens from `start`. Audio and text start at 0, and replace none.
    start: int
    length: int
    shape: tuple[int, ...]
    values: bytes  # the processor's output, in float32
    grid: tuple[int, ...] = ()  # frames, rows and columns of patches, where they vary
    indivisible: bool = False  # its tokens attend to each other both ways, so no step may end inside it
    # Under M-RoPE, where it goes on with the video of the item before it: its time since that video's start.
    video_time: int | None = None
    token_ids: tuple[int, ...] = ()  # the prompt of a text encoder, which takes no `values`

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.start + self.length


class Pooling(Struct, frozen=True, omit_defaults=True):
    """Asks for one vector for the whole prompt."""

    # Normalise an embedding, or make scores probabilities. None takes the model's setting.
    activation: bool | None = None
    dimensions: int | None = None  # cut an embedding to this many, before it is normalised
    skipped_tokens: int = 0  # an instruction before the text, which mean and CLS pooling leave out


class Adapter(Struct, frozen=True):
    """A LoRA adapter, already checked against the model."""

    key: str  # a collision-resistant hash of the rest
    tensors: bytes  # a safetensors file
    # By the name of the matrix that it changes: the names of its A and B tensors, and its scale.
    targets: dict[str, tuple[str, str, float]]


class LoRAUpdate(Struct, frozen=True):
    """Tells a worker to load an adapter into one of the device's LoRA slots or, with no slot, to drop it."""

    key: str
    slot: int | None
    adapter: Adapter | None = None  # sent only the first time


class Request(Struct, frozen=True, omit_defaults=True):
    """One sequence, already validated: it has at least one prompt token, and it fits in the context."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0  # lower runs first
    cache_salt: str = ""
    logits_processors: LogitsProcessors | None = None
    media: tuple[Media, ...] = ()  # in the prompt's order
    pooling: Pooling | None = None  # for a pooling model. `max_tokens` is 1, and that token means nothing
    token_types: list[int] = []  # one for each prompt token, or none if all are 0
    adapter: str = ""  # the key of a loaded `Adapter`
    index: int = 0  # its place among the sequences of one call, which take turns with other calls
    # How many of the prompt's last tokens are the chat template's generation prompt, which the next turn's
    # history may not repeat. A hybrid model snapshots its state before them.
    generation_prompt_len: int = 0

    @property
    def encoder_prompt(self) -> tuple[int, ...]:
        """The tokens that a text encoder reads, if the model has one. `prompt` is then the decoder's."""
        return self.media[0].token_ids if self.media else ()

    @property
    def num_prompt_tokens(self) -> int:
        """The tokens that usage counts: the prompt's, and the encoder's."""
        return len(self.prompt) + len(self.encoder_prompt)


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """Log-probabilities at one position, or what else `logprobs_mode` asks for."""

    logprob: float
    rank: int  # 1 for the likeliest token
    top_ids: list[int]
    top_logprobs: list[float]


class Started(Struct, frozen=True, array_like=True):
    """Sent once, with a request's first token."""

    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs] | None  # for every prompt token but the first
    scheduled_at: float | None = None  # `time.monotonic()` when it was first scheduled


class StepOutput(Struct, array_like=True):
    """What one engine step produced. `ids` and `tokens` pair up, and an id repeats if it got several."""

    ids: list[int] = []
    tokens: list[int] = []
    logprobs: dict[int, TokenLogprobs] = {}  # by index into `tokens`
    started: dict[int, Started] = {}  # by request id
    finished: dict[int, FinishReason] = {}  # by request id; a stop token is the last of its `tokens`
    vectors: dict[int, bytes] = {}  # by request id, in float32; sent as a pooling request finishes
    errors: dict[int, str] = {}  # by request id, why each that finished with "error" failed
    refused: dict[int, Refusal] = {}  # those of them that never started


class EngineInfo(Struct, frozen=True):
    """What the engine settled on at start."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    quantization: str | None = None  # the checkpoint's method, or the one applied while loading
    task: Literal["generate", "embed", "classify"] = "generate"
    vector_size: int = 0  # of an embedding, or the number of labels
    labels: tuple[str, ...] = ()
    token_types: int = 0  # how many the model tells apart
    media: Literal["image", "audio"] | None = None
    max_media_length: int = 0  # the longest that one `Media` may be
    adaptable: dict[str, tuple[int, int]] = {}  # outputs and inputs of each matrix that LoRA may change
    adapters: dict[str, tuple[str, str]] = {}  # by name, the key and path of each adapter given at start
    speculation: str | None = None  # the method that drafts tokens
    synthetic_acceptance_length: float | None = None  # if set, drafts are accepted unchecked, for timing


class EngineStats(Struct, frozen=True):
    running: int
    waiting: int
    used_blocks: int
    total_blocks: int
    # Totals since the start.
    steps: int
    preemptions: int
    prefix_queried_tokens: int
    prefix_hit_tokens: int
    draft_rounds: int = 0  # a round is one request's drafts in one step
    draft_tokens: int = 0
    accepted_drafts: tuple[int, ...] = ()  # by position among a round's drafts
    external_queried_tokens: int = 0  # those that the device's cache missed, if there is one on the host
    external_hit_tokens: int = 0
    device_bytes: int = 0  # the GPU memory that the engine's own process has allocated

    @property
    def kv_cache_usage(self) -> float:
        """The share of the blocks that requests hold. An encoder-only model has no blocks."""
        return self.used_blocks / max(self.total_blocks, 1)
