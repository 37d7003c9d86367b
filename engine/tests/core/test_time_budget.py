"""The target for a step's time, on simulated devices. test_scheduler.py checks that it changes no reply."""

import random
from dataclasses import replace

import pytest
from simulate_streams import DEVICES, GPU_LIMITS, WORKLOADS, Device, Simulation

from paceline.config import ConfigError, EngineConfig
from paceline.core.time_budget import round_step_size
from paceline.engine import choose_target_step_ms

STALL = dict(lengths=[(128, 200)] * 8, inject=30000)


def step_sizes(simulation):
    return [int(step.query_lens.sum()) for step in simulation.worker.steps]


@pytest.mark.slow
@pytest.mark.parametrize("queue_depth", [1, 2])
def test_a_long_prompt_stalls_no_stream_on_any_device(queue_depth):
    for seed in range(12):
        rng = random.Random(seed)
        token = rng.uniform(4e-6, 30e-6)
        device = Device(
            weights=190 * token,
            token=token,
            prefill_key=token / rng.choice([4000, 8000, 20000, 80000]),
            decode_key=token / rng.uniform(100, 2000),
            eager_launch=12e-3 * (queue_depth - 1),
        )
        workload = STALL | dict(lengths=[(rng.choice([20, 128, 700]), 400)] * rng.randint(1, 16))
        limits = replace(GPU_LIMITS, queue_depth=queue_depth)
        assert Simulation(device, limits=limits, seed=seed).run(**workload)["max_itl_ms"] < 110, seed


def test_the_stall_goes_and_the_prompt_is_hardly_later():
    before, after = Simulation(target_step_ms=0).run(**STALL), Simulation().run(**STALL)
    assert before["max_itl_ms"] > 300 and after["max_itl_ms"] < 100
    assert after["injected_ttft_s"] < 1.15 * Simulation().run(**WORKLOADS["ctx30k"])["seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workload", ["c32", "prefill", "long"])
def test_throughput_does_not_pay(device, workload):
    before, after = (Simulation(DEVICES[device], target).run(**WORKLOADS[workload]) for target in (0, 70))
    assert after["seconds"] < 1.03 * before["seconds"]


def test_steps_are_full_while_nobody_decodes():
    simulation = Simulation()
    simulation.run([(30000, 1), (10960, 1)])
    assert step_sizes(simulation) == [8192] * 5


def test_prompts_advance_when_decoding_alone_is_over_the_target():
    slow = Device(weights=0.1, token=400e-6, prefill_key=10e-9)
    alone = Simulation(slow).run([(8000, 1)])["seconds"]
    before, after = (Simulation(slow, target).run([(16, 40)] * 4, inject=8000) for target in (0, 70))
    assert after["injected_ttft_s"] < 1.25 * alone  # which includes the two decode steps in flight
    assert after["max_itl_ms"] < before["max_itl_ms"] / 5


def test_steps_that_were_held_up_do_not_shrink_the_next():
    simulation = Simulation(Device(hold_ups=0.1))
    simulation.run([(512, 16)] * 300, concurrency=110)
    calm = Simulation()
    calm.run([(512, 16)] * 300, concurrency=110)
    assert len(step_sizes(simulation)) < 1.25 * len(step_sizes(calm))


@pytest.mark.parametrize("slowdown", [0.4, 2])
def test_the_costs_follow_a_device_whose_speed_changes(slowdown):
    simulation, device = Simulation(), Device()
    simulation.run(**STALL)
    simulation.worker.device = replace(
        device, token=slowdown * device.token, prefill_key=slowdown * device.prefill_key
    )
    simulation.run(**STALL)
    assert 60 < simulation.run(**STALL)["max_itl_ms"] < 100


def test_step_sizes_are_round():
    sizes = {round_step_size(tokens) for tokens in range(100, 4000)}
    assert sizes == {96, 128, 192, 256, 384, 512, 768, 1024, 2048, 3072, 4096}
    assert round_step_size(0.3) == 1


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({}, 70),
        (dict(target_step_ms=0), 0),
        (dict(max_num_batched_tokens=4096), 0),
        (dict(max_num_batched_tokens=4096, target_step_ms=30), 30),
        (dict(enable_chunked_prefill=False), 0),
        (dict(batch_invariant=True), 70),
    ],
)
def test_the_default_target_yields_to_the_users_own_choice_of_steps(settings, target):
    assert choose_target_step_ms(EngineConfig(model="none", **settings)) == target


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_step_ms=-1),
        dict(target_step_ms=float("nan")),
        dict(target_step_ms=50, enable_chunked_prefill=False),
    ],
)
def test_a_target_that_cannot_apply_is_refused(settings):
    with pytest.raises(ConfigError, match="target_step_ms"):
        EngineConfig(model="none", **settings)
