"""Names the settings of a recommendation, for the sentences and tables about them."""

from dataclasses import dataclass
from functools import cached_property

from paceline_bench.goal.axes import axes_of, values_text
from paceline_bench.results.headlines import Metric, describe
from paceline_bench.results.recommendation import Recommendation, Setting
from paceline_bench.results.rows import Row


@dataclass
class NamedSettings:
    recommendation: Recommendation
    rows: dict[str, Row]
    """The run's rows, by id."""

    @property
    def metric(self) -> Metric:
        return describe(self.recommendation.metric)

    @property
    def metric_name(self) -> str:
        """The metric's label, as it stands within a sentence."""
        label = self.metric.label
        return label if label[1:2].isupper() else label[0].lower() + label[1:]

    @property
    def winner(self) -> Setting | None:
        return self.recommendation.settings[0] if self.recommendation.engine else None

    @cached_property
    def by_row(self) -> dict[str, Setting]:
        return {id: setting for setting in self.recommendation.settings for id in setting.rows}

    @cached_property
    def load_varies(self) -> bool:
        return any(each.load != self.recommendation.settings[0].load for each in self.recommendation.settings)

    @cached_property
    def _model_varies(self) -> bool:
        return len({each.model for each in self.recommendation.settings}) > 1

    def family(self, setting: Setting) -> str:
        return axes_of(self.rows[setting.rows[0]]).family

    def choices(self, setting: Setting) -> dict[str, object]:
        """Return what was chosen besides the engine and the load."""
        model = {"model": setting.model} if self._model_varies else {}
        return model | axes_of(self.rows[setting.rows[0]]).args

    def details(self, setting: Setting) -> str:
        """Return what tells a setting from its engine's others, in brackets after a space, or nothing."""
        text = values_text(self.choices(setting) | (setting.load if self.load_varies else {}))
        return f" ({text})" if text else ""

    def label(self, setting: Setting) -> str:
        return self.family(setting) + self.details(setting)


def listed(parts: list[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
