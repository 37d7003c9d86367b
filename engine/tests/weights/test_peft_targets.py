"""Which modules an adapter's config targets, against PEFT's own rule."""

import pytest

from paceline.weights.peft import PeftConfig

MODULES = [
    f"model.layers.{index}.{name}" for index in range(3) for name in ("self_attn.q_proj", "mlp.up_proj")
]


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=["q_proj"], layers_to_transform=0),
        dict(target_modules=["q_proj", "model.layers.0.mlp.up_proj"], layers_to_transform=[1]),
        dict(target_modules=r".*\.[02]\..*_proj", exclude_modules=["0.mlp.up_proj"]),
    ],
)
def test_the_targets_are_pefts(settings):
    peft = pytest.importorskip("peft")
    is_target = peft.tuners.tuners_utils.check_target_module_exists
    ours, theirs = PeftConfig("LORA", r=8, lora_alpha=8, **settings), peft.LoraConfig(**settings)
    assert list(filter(ours.targets, MODULES)) == [name for name in MODULES if is_target(theirs, name)]
