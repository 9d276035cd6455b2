"""Single steps of the built-in loop, without the supervisor, logs, checkpoints or export around them."""

from functools import partial
from types import SimpleNamespace

import torch

from shardline import Run
from shardline.config.user_objects import NO_USER_OBJECTS
from shardline.lifecycle.opening import Opening
from shardline.lifecycle.steps import StepLoop
from shardline.loops.rl import train_step
from shardline.runtime.heartbeat import Heartbeat


def start_run(config, stack, user_objects=NO_USER_OBJECTS):
    """Returns a started `Run`, which `stack` closes. A failed assertion reaches the test as it is."""
    run = Run._for_built_in_loop(config, user_objects)
    supervisor = SimpleNamespace(cleanup=stack, heartbeat=Heartbeat())
    run._loop = StepLoop(run._start_job(supervisor, Opening(), stack))
    return run


def take_step(run, body=train_step):
    """Returns the batch and the metrics of `body(run, step)`."""
    loop = run._loop
    with loop.step_timer:
        body(run, loop.begin_step())
        return loop.commit_step()


class Watcher:
    """Records a sharded model's passes, and the whole gradient of each update that is applied."""

    def __init__(self, model):
        self.passes = []
        self.gradients = []
        for name in ("forward", "backward"):
            setattr(model, name, partial(self.record_pass, name, getattr(model, name)))
        model.step = partial(self.record_update, model, model.step)

    def record_pass(self, name, method, batch, *args, **kwargs):
        self.passes.append((name, len(batch)))
        return method(batch, *args, **kwargs)

    def record_update(self, model, step, *args):
        self.gradients.append(whole_gradients(model))
        step(*args)


def whole_gradients(model):
    """Collective."""
    gradients = {name: weight.grad for name, weight in model.optimizer.named.items()}
    return {name: getattr(grad, "full_tensor", grad.detach)().clone() for name, grad in gradients.items()}


def assert_same_gradients(ours, expected):
    for role, updates in ours.items():
        for gradients, others in zip(updates, expected[role], strict=True):
            largest = max(float(other.abs().max()) for other in others.values())
            torch.testing.assert_close(gradients, others, atol=1e-4 * largest, rtol=0)
