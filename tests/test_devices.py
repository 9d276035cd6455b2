"""A node's GPUs are never passed over in silence, and NCCL is set up as SGLang's launcher would."""

import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardline.config.schema import Config, RolloutConfig
from shardline.errors import UserError
from shardline.runtime import device
from support.ranks import on_ranks
from support.runs import train_each


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node on which CUDA does not start."""

    def node(card="0x030200", device_file=True, visible=None, build="13.4"):
        (tmp_path / "pci/0000:01").mkdir(parents=True)
        (tmp_path / "pci/0000:01/vendor").write_text("0x10de\n")
        (tmp_path / "pci/0000:01/class").write_text(f"{card}\n")
        (tmp_path / ("nvidia0" if device_file else "nvidiactl")).touch()
        monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
        monkeypatch.setattr(device, "PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The driver is too old")))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return node


@pytest.mark.parametrize("state", [{}, {"device_file": False, "visible": "0,1"}])
def test_gpus_that_were_given_and_do_not_work_stop_the_run(node, state):
    node(**state)
    with pytest.raises(UserError, match=r"(?s)driver is too old.*CUDA_VISIBLE_DEVICES"):
        device.claim_device()


@pytest.mark.parametrize(
    ("state", "warning"),
    [
        ({"visible": ""}, None),
        ({"visible": "NoDevFiles"}, None),
        ({"card": "0x020000", "device_file": False}, None),  # a network card
        ({"device_file": False}, "The driver is too old"),
        ({"build": None}, "this build of torch has no CUDA."),
    ],
)
def test_other_nodes_train_on_the_cpus_with_a_warning_where_gpus_idle(node, state, warning):
    node(**state)
    assert device.claim_device().type == "cpu"
    assert device.why_gpus_idle(torch.device("cpu")) == warning


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="--nproc_per_node=4"):
        device.claim_device()


NAMES = ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE", "TORCH_DIST_USE_NCCL2")


def environment_of_the_first_group(rollout, users):
    for name in NAMES:
        os.environ.pop(name, None)
    os.environ.update(users)
    seen = []

    def watched(*args, **kwargs):
        seen.extend(map(os.environ.get, NAMES))
        raise InterruptedError

    with mock.patch.object(dist, "init_process_group", watched), pytest.raises(InterruptedError):
        train_each(Config(rollout=RolloutConfig(**rollout)))
    return seen


@pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")
@pytest.mark.parametrize(
    ("rollout", "users", "expected"),
    [
        ({}, {}, ["0", "0", "0"]),
        ({"sglang": {"enable_nccl_nvls": True}}, {"NCCL_CUMEM_ENABLE": "1"}, ["1", "1", "0"]),
        ({"engine": "torch"}, {}, [None] * 3),
        ({"sglang_process": "child"}, {}, [None] * 3),
    ],
)
def test_sglangs_environment_is_set_before_the_first_group(rollout, users, expected):
    assert on_ranks(1, environment_of_the_first_group, rollout, users) == [expected]
