"""Creates the default process group, in a way that survives restarts by torchrun.

torchrun keeps its store across restarts, including the addresses of dead ranks. It also counts restarts per
node, so the count cannot tell the attempts apart. The ranks therefore agree on a fresh key prefix first.
Rank 0 makes a random prefix, and every other rank a random ticket. With prefix "aaa" and ticket "bbb":

    rank 1 sets   ticket/1 = bbb     and waits for the key bbb
    rank 0 sets   bbb      = aaa     again and again, as ticket/1 may still be that of an earlier attempt
    rank 1 sets   aaa/1    = here    which tells rank 0 that the live rank 1 has the prefix
"""

import atexit
import faulthandler
import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from shardline.errors import UserError
from shardline.runtime.cpu import share_cores
from shardline.runtime.device import backend, claim_device
from shardline.runtime.watchdog import PATIENCE


def join_ranks(timeout: timedelta) -> bool:
    """Claims this rank's device and creates the default process group, which lasts until the process exits.

    Returns:
        False if there was a default group already. That group is left as it is.
    """
    device = claim_device()
    share_cores(device)
    if dist.is_initialized():
        return False
    store: dist.Store = dist.HashStore()
    rank = 0
    world_size = 1
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        handshake_store = dist.PrefixStore("shardline", store)
        if rank == 0:
            prefix = _hand_out_prefix(handshake_store, world_size, timeout)
        else:
            prefix = _ask_for_prefix(handshake_store, rank)
        store = dist.PrefixStore(prefix, store)
    dist.init_process_group(backend(device), store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_destroy_default_group)
    return True


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    ticket = uuid.uuid4().hex
    store.set(f"ticket/{rank}", ticket)
    prefix = store.get(ticket).decode()
    store.set(f"{prefix}/{rank}", "here")
    return prefix


def _hand_out_prefix(store: dist.Store, world_size: int, timeout: timedelta) -> str:
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()
    missing_ranks = list(range(1, world_size))
    while True:
        missing_ranks = [rank for rank in missing_ranks if not store.check([f"{prefix}/{rank}"])]
        if not missing_ranks:
            return prefix
        if time.monotonic() > deadline:
            raise UserError(f"Ranks {missing_ranks} have not started. See the output of their nodes.")
        for rank in missing_ranks:
            if store.check([f"ticket/{rank}"]):
                ticket = store.get(f"ticket/{rank}").decode()
                store.set(ticket, prefix)
        time.sleep(0.02)


def _destroy_default_group() -> None:
    if dist.is_initialized():
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)  # ends the process if this hangs
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
