import gzip
import json
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shardline.config.resources import Resources
from shardline.config.schema import Config, ParallelConfig
from shardline.monitor import timer as clock_module
from shardline.monitor.advice import Adviser
from shardline.monitor.timer import PhaseTimer
from shardline.parallel.mesh import Mesh
from shardline.runtime import cpu, device
from shardline.runtime.heartbeat import Interrupted
from support.batches import batch_of
from support.models import sharded
from support.ranks import on_ranks
from support.runs import read_metrics, tiny_config, train_on


class Stopwatch:
    """Time that passes only when told to."""

    now = 0.0

    def perf_counter(self):
        return self.now


def scripted_steps():
    watch = clock_module.time = device.time = Stopwatch()
    mesh = Mesh(ParallelConfig())
    clock, slow = PhaseTimer(Config(), mesh), mesh.rank == 1
    clock.peak_flops = 100
    actor = SimpleNamespace(
        role="actor", resources=Resources(), flop_counter=SimpleNamespace(flops=50 + 100 * slow)
    )

    def spend(working, kind=None, communicating=0):
        watch.now += working
        if kind:
            with mesh.traffic.timed(kind, 1000):
                watch.now += communicating

    with clock.phase("save_checkpoint"):
        spend(2)
    spend(100)  # in no step and no phase
    with clock.step(1):
        with clock.phase("gen"):
            spend(6 if slow else 2, "objects", 0 if slow else 4)
        for _ in range(2):
            with clock.phase("update_actor"), mesh.traffic.timed("outer"):
                spend(0, "all_gather", 2)
            clock.count("perf/reshard_bytes", 5 + slow)
        with suppress(Interrupted), clock.phase("testing"), clock.phase("gen"):
            spend(8)
            raise Interrupted
    first = clock.metrics(batch_of(["ab", "cde"]), [actor])
    with clock.step(2), clock.phase("gen"):
        spend(1)
    return first, clock.metrics(batch_of(["a"]), [])


def test_the_metrics_of_a_scripted_step():
    results = on_ranks(2, scripted_steps)
    assert results[0] == results[1]
    first, second = ({k: v for k, v in metrics.items() if "memory" not in k} for metrics in results[0])
    assert first == {
        "timing_s/step": 20,
        "timing_s/save_checkpoint": 2,
        "timing_s/gen": 6,
        "timing_s/update_actor": 4,
        "timing_s/testing": 8,
        "perf/time_per_step": 20,
        "perf/total_num_tokens": 11,
        "perf/throughput": 11 / 20 / 2,
        "perf/communication_share": (2 + 4) / 20,
        "perf/communication_bytes": 3000,
        "perf/wait_s": 2,
        "perf/wait_share": 2 / 20,
        "perf/slowest_all_gather_s": 2,
        "perf/reshard_bytes": 12,
        "perf/mfu/actor": 100 / 4 / 100,
    }
    assert {k: v for k, v in second.items() if k.startswith("timing")} == {
        "timing_s/step": 1,
        "timing_s/gen": 1,
    }
    assert second["perf/communication_bytes"] == second["perf/communication_share"] == 0


def step_of_a_users_loop():
    watch = clock_module.time = device.time = Stopwatch()
    timer = PhaseTimer(Config(), Mesh(ParallelConfig()))
    with timer.step(1):
        for name in ("search", "step"):
            with timer.phase(name):
                watch.now += 2
    return timer.metrics(batch_of([]), [])


def test_a_step_may_have_no_samples_and_only_phases_of_the_user():
    [metrics] = on_ranks(1, step_of_a_users_loop)
    assert (metrics["timing_s/step"], metrics["timing_s/search"], metrics["perf/throughput"]) == (4, 2, 0)


def peaks_of_two_phases():
    clock = PhaseTimer(Config(), Mesh(ParallelConfig()))
    with clock.step(1):
        with clock.phase("gen"):
            torch.ones(2**26)
        with clock.phase("adv"):
            pass
    return clock.metrics(batch_of(["a"]), [])


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="the peak cannot be reset here")
def test_each_phase_has_its_own_peak_memory():
    [metrics] = on_ranks(1, peaks_of_two_phases)
    assert metrics["perf/max_memory_allocated_gb"] == metrics["perf/peak_memory_gb/gen"]
    assert metrics["perf/peak_memory_gb/gen"] - metrics["perf/peak_memory_gb/adv"] == pytest.approx(
        0.25, abs=0.05
    )


def fsdp_traffic():
    counted = {}
    for shard in (4, 2, 1):
        mesh, layer = Mesh(ParallelConfig(shard=shard)), nn.Linear(16, 16, bias=False)
        ranks = mesh.weights["shard"] if shard == 4 else mesh.weights["replicate", "shard"]
        fully_shard(layer, mesh=ranks, reshard_after_forward=False)
        layer.set_force_sum_reduction_for_comms(True)
        mesh.traffic.watch(layer, replicas=4 // shard)
        for last in (False, True):  # the replicas' sum waits for the last pass
            layer.set_requires_all_reduce(last)
            layer(torch.full((1, 16), mesh.rank / 2)).sum().backward()
        assert torch.equal(layer.weight.grad.full_tensor(), torch.full((16, 16), 1.5))
        assert type(layer.weight.grad.to_local()) is torch.Tensor
        assert all(seconds > 0 for seconds in mesh.traffic.drain()[0].values())
        counted[shard] = mesh.traffic.bytes
    return counted


def test_the_bytes_of_full_hybrid_and_replicated_fsdp():
    assert on_ranks(4, fsdp_traffic)[0] == {  # of a matrix of 1024 bytes
        4: {"all_gather": 1536, "reduce_scatter": 1536},
        2: {"all_gather": 1024, "reduce_scatter": 1024, "all_reduce": 512},
        1: {"all_reduce": 1536},
    }


@pytest.mark.parametrize(
    ("kinds", "waits", "setting"),
    [
        ({"all_gather": 0.09}, {}, None),
        ({"all_gather": 0.2, "objects": 0.01}, {"gen": 0.01}, "memory.keep_gathered"),
        ({"all_to_all": 0.2}, {}, "parallel.sequence"),
        ({"reshard": 0.2}, {}, "rollout.bucket_mb"),
        ({"objects": 0.3}, {"gen": 0.2, "reward": 0.09}, "rollout.max_new_tokens"),
        ({"objects": 0.3}, {"reward": 0.3}, "reward.workers"),
    ],
)
def test_advice_names_a_setting_once(caplog, kinds, waits, setting):
    adviser = Adviser(ParallelConfig(sequence=2), shards=2)
    for _ in range(4):
        adviser.review(1.0, kinds, waits, keep_gathered=False)
    assert not caplog.messages, "a few lost seconds are not worth a warning"
    for _ in range(1000):
        adviser.review(1.0, kinds, waits, keep_gathered=False)
    assert [setting in message for message in caplog.messages] == ([True] if setting else [])


def test_the_allocators_retries_are_explained_once(caplog):
    adviser = Adviser(ParallelConfig(), shards=1)
    for retries in (0, 3, 5):
        adviser.review_retries(retries)
    assert ["3 times" in message for message in caplog.messages] == [True]


def test_a_chosen_step_and_rank_write_a_trace_with_the_phases_named(tiny, tmp_path):
    overrides = {"train.steps": 2, "output.profile_steps": [2], "output.profile_ranks": [1]}
    config = tiny_config(tiny(), tmp_path, overrides)
    train_on(2, config)
    [trace] = Path(config.output.dir, "profiles").iterdir()
    assert trace.name == "step-000002-rank-1.json.gz"
    names = {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    line = read_metrics(config.output.dir)[1]
    phases = {name.removeprefix("timing_s/") for name in line if name.startswith("timing_s/")} - {"step"}
    assert names >= phases >= {"update_weights", "gen", "reward", "ref", "update_critic", "update_actor"}
    assert min(line[f"perf/{name}"] for name in ("mfu/actor", "mfu/critic", "slowest_all_gather_s")) > 0


def flop_ratios(folders):
    cpu.USE_ONEDNN = False  # torch's counter knows neither it nor the fused attention of CPUs
    mesh, ratios = Mesh(ParallelConfig()), []
    batch = batch_of(["a reply", "b", "another reply"], ["a prompt", "a prompt", "a longer prompt"])
    for folder in folders:
        model = sharded("actor", folder, Config(), mesh, Resources())
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model.forward(batch)
            model.backward(batch, lambda samples, output: output.log_probs.sum())
        counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
        # torch counts each segment's whole rectangle of scores, and we the pairs that the mask shows.
        segments = [(8, 8), (6, 14), (15, 15), (12, 27)]  # queries and keys
        whole = sum(queries * keys for queries, keys in segments)
        shown = whole - sum(queries * (queries - 1) // 2 for queries, _ in segments)
        ratios.append(
            model.flop_counter.flops / (sum(counts.values()) - counts["aten.bmm"] * (1 - shown / whole))
        )
    return ratios


def test_the_flops_behind_mfu_agree_with_torchs_counter(tiny):
    folders = [tiny("llama", hidden_size=128, intermediate_size=256), tiny("gpt2", hidden_size=128)]
    assert on_ranks(1, flop_ratios, folders)[0] == pytest.approx([1, 1], rel=1e-4)
