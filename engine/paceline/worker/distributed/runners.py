"""The runner, as one of several."""

from dataclasses import replace

import msgspec

from paceline.config import EngineConfig
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline.worker.distributed.communicator import Peers
from paceline.worker.model_runner import Runner
from paceline.worker.speculation import SpeculativeRunner


class RankRunner(Runner):
    """Every rank gathers the same logits and draws the same noise, so each samples for itself."""

    def __init__(self, config: EngineConfig, model: ModelConfig, peers: Peers) -> None:
        self._peers = peers
        super().__init__(config, model)
        adaptable = peers.exchange(self.info.adaptable, dict[str, tuple[int, int]])
        shapes = {name: shape for own in adaptable for name, shape in own.items()}
        self.info = msgspec.structs.replace(self.info, adaptable=shapes)

    def _open_source(self) -> Source:
        source = super()._open_source()
        self._peers.exchange(None, None)  # a collective would not wait as long as a download can take
        return replace(source, shard=self._peers.shard)

    def _agree(self, blocks: int) -> int:
        return min(self._peers.exchange(blocks, int))

    def _free_memory(self) -> int:
        """Ranks may share a device, so none measures it while another allocates."""
        self._peers.exchange(None, None)
        free = super()._free_memory()
        self._peers.exchange(None, None)
        return free

    def _gpu_room(self, free_at_start: int) -> int:
        return super()._gpu_room(free_at_start) // self._peers.sharers


class SpeculativeRankRunner(RankRunner, SpeculativeRunner):
    pass
