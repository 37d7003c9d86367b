"""What each family declares, and what the declared methods do."""

import pytest
import torch
from tiny_engines import prompts, start
from tiny_models import greedy, run
from transformers import AutoModelForCausalLM

from paceline.models.interfaces import supports_lora, supports_parallelism
from paceline.models.llama import Llama
from paceline.models.registry import FAMILIES


def architectures_without(feature):
    return {name.partition("For")[0] for name, family in FAMILIES.items() if not feature(family)}


def test_the_families_that_lack_a_feature():
    assert architectures_without(supports_parallelism) == {"Bart", "T5", "Whisper", "GPT2LMHeadModel"}
    assert architectures_without(supports_lora) == {"Bart", "T5", "Whisper"}


def test_a_plugins_subclass_inherits_lora_but_not_parallelism():
    class Plugin(Llama):
        pass

    assert supports_lora(Plugin) and not supports_parallelism(Plugin)
    assert not supports_lora(lambda config, source, context: Plugin(config, source, context))


@pytest.mark.parametrize(("family", "architecture"), [("llama", "Llama"), ("gemma3", "Gemma3")])
def test_aux_hidden_states_are_the_inputs_of_the_blocks(tiny_model, monkeypatch, family, architecture):
    layers, recorded = [2, 0], torch.zeros(128, 2, 96)

    class Recording(FAMILIES[f"{architecture}ForCausalLM"]):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.record_aux_hidden_states(layers, recorded)

    monkeypatch.setitem(FAMILIES, f"{architecture}ForCausalLM", Recording)
    (prompt,) = prompts(20)
    run(start(tiny_model(family), device="cpu"), greedy([prompt], 1))
    reference = AutoModelForCausalLM.from_pretrained(tiny_model(family)).requires_grad_(False)
    inputs = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.stack([inputs[layer][0] for layer in layers], dim=1)
    torch.testing.assert_close(recorded[:20], expected, atol=1e-4, rtol=1e-4)
