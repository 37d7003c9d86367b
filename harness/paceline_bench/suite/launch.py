"""One way to start one server."""

import re
from dataclasses import dataclass

from paceline_bench.suite.overrides import VARIABLE
from paceline_bench.suite.schema import Engine


@dataclass
class Launch:
    """An engine with all its settings for one test. Cells whose launches are equal share a server."""

    name: str
    engine: Engine
    """The engine, with the settings of the suite, the test and the sweep merged in."""
    model: str

    @property
    def weights(self) -> str:
        return self.engine.model or self.model

    @property
    def parts(self) -> dict[str, "Launch"]:
        return {
            name: Launch(f"{self.name}.{name}", Engine(**dict(part)), self.model)
            for name, part in (self.engine.parts or {}).items()
        }

    @property
    def port_names(self) -> set[str]:
        """The placeholders such as `{kv_port}`. Each stands for the same port in all of its processes."""
        written = re.findall(r"\{(\w+_port)\}", self.engine.model_dump_json())
        return {*written, *(f"{name}_port" for name in self.parts)}

    @property
    def unset(self) -> list[str]:
        """Environment variables that the engine refers to and that have no value."""
        key = self.engine.api_key.get_secret_value() if self.engine.api_key else ""
        return sorted({match[1] for match in VARIABLE.finditer(self.engine.model_dump_json() + key)})
