"""Model families, one to a file, each holding only its maths. `registry` picks one for a checkpoint."""

from paceline.models.interfaces import Family, Model
from paceline.models.registry import FAMILIES

__all__ = ["FAMILIES", "Family", "Model"]
