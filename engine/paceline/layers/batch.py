"""What the layers know of the step that they run in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from paceline.weights.lora import LoRAMapping
from paceline_kernels.attention.jobs import AttentionJobs
from paceline_kernels.attention.mla_jobs import ExpandedJobs
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.recurrent.state import RecurrentBatch


class ImageEmbeddings(NamedTuple):
    """What images change in a step, token by token."""

    replaced: Tensor  # [tokens, 1]: whether the token's embedding is replaced by its row of `vectors`
    vectors: Tensor
    shifts: Tensor  # [tokens, 3]: its M-RoPE position in time, height and width, minus its plain position
    lookahead: Tensor | None = None  # [tokens], int32: how many later tokens it sees in a bidirectional image

    def merge_into(self, embeddings: Tensor) -> Tensor:
        # DeepStack's features follow in further columns of `vectors`.
        return self.vectors[:, : embeddings.shape[1]].where(self.replaced, embeddings)


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one sequence after another. Under a CUDA graph, padding follows them."""

    ids: Tensor
    # These two are the attention metadata. A layer reads each at `Attention.metadata_index`.
    groups: Sequence[PagedTokens]
    jobs: Sequence[Sequence[AttentionJobs]]
    logits_indices: Tensor | None  # the tokens whose logits are needed; None for all
    # Sequence i has the tokens from `query_start_loc[i]` up to the next entry. Padding sequences are empty.
    query_start_loc: Tensor
    images: ImageEmbeddings | None = None  # for a model that takes images
    cos_sin: Tensor | None = None  # each token's rotation, where its position alone does not give it
    lora_slots: LoRAMapping | None = None  # shared with the LoRA layers
    recurrent: RecurrentBatch | None = None  # for a model with recurrent layers
    expanded: ExpandedJobs | None = None  # under MLA, if any chunk may attend in the expanded form

    @property
    def positions(self) -> Tensor:
        return (self.recurrent or self.groups[0]).positions

    def keep_wanted(self, x: Tensor) -> Tensor:
        """Keep only the rows of `x` whose logits are needed. Every later layer must see only those."""
        if self.logits_indices is None:
            return x
        if self.lora_slots:
            self.lora_slots.current = self.lora_slots.at_logits_indices
        return x.index_select(0, self.logits_indices)
