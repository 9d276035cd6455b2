"""`Run`: the object from which a training loop gets its models, its engine and its steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import Tensor

from shardline.checkpoint.restart import plan_restart
from shardline.config.arguments import resolve_arguments
from shardline.config.load import Source
from shardline.config.schema import Config
from shardline.config.sides import num_training_ranks
from shardline.config.user_objects import Callback, Result, UserObjects, named_rows
from shardline.data.batch import Batch
from shardline.engine.start import prepare_environment
from shardline.errors import StepFailed, UserError
from shardline.lifecycle.failures import keeping_finished_steps
from shardline.lifecycle.job import TrainingJob
from shardline.lifecycle.opening import AlreadyFinished, Opening
from shardline.lifecycle.reshard import RolloutEngine
from shardline.lifecycle.rl_job import RLJob
from shardline.lifecycle.sampling_job import SamplingJob, serving_on_exit
from shardline.lifecycle.split_job import SplitJob, reporting_outcome
from shardline.lifecycle.stand_ins import not_a_training_rank, stand_in
from shardline.lifecycle.steps import StepLoop
from shardline.lifecycle.supervised_job import SupervisedJob
from shardline.runtime.cpu import return_freed_memory
from shardline.runtime.supervisor import Supervisor, supervised
from shardline.split.link import TrainerLink
from shardline.training.actor import Actor
from shardline.training.advantage import AdvantageEstimator
from shardline.training.critic import Critic
from shardline.training.models import FrozenModel
from shardline.training.teacher import Teacher


class Run:
    """A training run, for a loop of your own. It takes the same arguments as `shardline.train`.

        with shardline.Run("grpo.yaml") as run:
            for step in run.steps():
                shardline.reshard(run.actor, run.engine)
                batch = run.rollout()
                ...

    Entering the `with` block loads the models, starts the engine, and resumes from the run folder. Every
    rank runs the same loop and holds the same batches, so every rank must make the same calls in the same
    order. If an exception leaves the block before the step has updated a model, the previous step is saved.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | Source,
        reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        *,
        data: Iterable[Any] | None = None,
        validation: Iterable[Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
        callbacks: Sequence[Callback] = (),
        restart: bool = False,
    ) -> None:
        resolved = resolve_arguments(
            config,
            reward,
            data,
            validation,
            tools,
            environment,
            callbacks,
            needs_reward=False,
            restart=restart,
        )
        self._prepare(*resolved, built_in_loop=False, restart=restart)

    @classmethod
    def _for_built_in_loop(
        cls,
        config: Config,
        user_objects: UserObjects,
        restart: bool = False,
        skips_finished_run: bool = False,
    ) -> "Run":
        """Makes the run of `shardline.train` or the command line, which have checked the arguments.

        With `skips_finished_run`, a run that is already finished has only its `result`, and no models.
        """
        run = cls.__new__(cls)
        run._prepare(config, user_objects, built_in_loop=True, restart=restart)
        # The sampling ranks of `rollout.ranks` start their engines without waiting for the run folder.
        run._skips_finished_run = skips_finished_run and not config.rollout.ranks
        return run

    def _prepare(self, config: Config, user_objects: UserObjects, built_in_loop: bool, restart: bool) -> None:
        self._config = config
        self._user_objects = user_objects
        self._built_in_loop = built_in_loop
        self._restart = restart
        self._skips_finished_run = False
        self._earlier_result: Result | None = None  # Set if a finished run has been skipped.
        self._loop: StepLoop | None = None
        self._sampling_job: SamplingJob | None = None  # A rank that only samples has this and no loop.

    def __enter__(self) -> "Run":
        if not self._config.is_supervised:
            prepare_environment(self._config.rollout)
        with ExitStack() as stack:
            stack.callback(return_freed_memory)  # A notebook may go on to other work.
            supervisor = stack.enter_context(supervised(self._config))
            watchdog = supervisor.watchdog
            restart = plan_restart(Path(self._config.output.dir)) if self._restart else None
            opening = Opening(restart, self._skips_finished_run)
            if watchdog.rank < num_training_ranks(self._config.rollout, watchdog.world_size):
                try:
                    self._loop = StepLoop(self._start_job(supervisor, opening, stack))
                    stack.enter_context(keeping_finished_steps(self._loop))
                except AlreadyFinished as finished:
                    self._earlier_result = finished.result
            else:
                job = SamplingJob(self._config, self._user_objects, supervisor, self._built_in_loop, opening)
                self._sampling_job = job
                stack.enter_context(serving_on_exit(job))
            self._exit_stack = stack.pop_all()  # Start-up has succeeded, so all stay open until __exit__.
        return self

    def _start_job(self, supervisor: Supervisor, opening: Opening, stack: ExitStack) -> TrainingJob:
        if self._config.is_supervised:
            return SupervisedJob(self._config, self._user_objects, supervisor, opening)
        if not self._config.rollout.ranks:
            return RLJob(self._config, self._user_objects, supervisor, self._built_in_loop, opening)
        link = TrainerLink(supervisor, self._config.rollout.ranks)
        stack.enter_context(reporting_outcome(link, supervisor, lambda: self._step_loop.result))
        return SplitJob(self._config, self._user_objects, supervisor, self._built_in_loop, opening, link)

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exit_stack.__exit__(error_type, error, traceback)

    @property
    def _step_loop(self) -> StepLoop:
        if self._loop is None:
            raise UserError("The run has not started. Use it as `with shardline.Run(...) as run:`.")
        return self._loop

    @property
    def _job(self) -> TrainingJob:
        return self._step_loop.job

    def _rl_job(self, name: str) -> RLJob:
        if self._sampling_job:
            raise not_a_training_rank(name)
        if not isinstance(self._job, RLJob):
            raise UserError(
                f"{name} needs train.method=rl, and this run's method is {self.config.train.method}. "
                "run.next_batch() returns its next rows."
            )
        return self._job

    @property
    def config(self) -> Config:
        """The run's settings. Inside the `with` block, `train.data_passes` has become `train.steps`."""
        if self._sampling_job:
            return self._sampling_job.config
        return self._job.config if self._loop else self._config

    @property
    def rank(self) -> int:
        """The number of this process among all ranks, counted from 0."""
        return self._sampling_job.link.job.rank if self._sampling_job else self._job.mesh.rank

    @property
    def trains(self) -> bool:
        """False on the ranks that `rollout.ranks` sets aside for sampling, which skip the loop's body."""
        return self._sampling_job is None

    @property
    def tokenizer(self) -> Any:
        """The actor's tokenizer, as transformers loads it."""
        return (self._sampling_job or self._job).inputs.tokenizer

    @property
    def actor(self) -> Actor:
        """The model that is trained."""
        if self._sampling_job:
            return stand_in("run.actor")
        return self._job.roles.actor

    @property
    def engine(self) -> RolloutEngine | None:
        """The engine that samples responses. It is None for the supervised methods, which do not sample."""
        if self._sampling_job:
            return stand_in("run.engine")
        return self._job.engine if isinstance(self._job, RLJob) else None

    @property
    def critic(self) -> Critic | None:
        """The value model. It is None unless `algorithm.advantage` is `gae` or `algorithm.critic` is true."""
        if self._sampling_job:
            return stand_in("run.critic") if self.config.uses_critic else None
        return self._job.roles.critic

    @property
    def reference(self) -> FrozenModel | None:
        """The frozen model against which the KL is measured.

        In RL it is None if `kl.coef` is 0. Of the supervised methods, only DPO has a reference.
        """
        if self._sampling_job:
            return stand_in("run.reference") if self.config.uses_reference else None
        return self._job.roles.reference

    @property
    def teacher(self) -> Teacher | None:
        """The frozen model that distillation learns from. It is None unless `teacher.path` is set."""
        if self._sampling_job:
            return stand_in("run.teacher") if self.config.teacher.path else None
        return self._job.roles.teacher

    @property
    def kl_coef(self) -> float:
        """The weight of the KL in this step. It starts at `kl.coef`, and adapts if `kl.target` is set."""
        return self.config.kl.coef if self._sampling_job else self._job.roles.kl.coef

    @property
    def advantage(self) -> AdvantageEstimator:
        """`run.advantage(batch)` applies `algorithm.advantage` to the batch's columns."""
        if self._sampling_job:
            return stand_in("run.advantage")
        return self._rl_job("run.advantage").advantage

    @property
    def result(self) -> Result:
        """The final model's folder and the last metrics. It exists once the run has finished."""
        result = self._earlier_result or (self._sampling_job or self._step_loop).result
        if result is None:
            raise UserError("The run has no result until its loop over run.steps() has finished.")
        return result

    def steps(self, state: Mapping[str, Any] | None = None) -> Iterator[int]:
        """Yields the numbers of the remaining steps, counted from 1.

        After each step it logs, validates, saves and reacts to signals. The actor is exported after the
        last step. After a `break`, it is exported when the `with` block ends.

        `state` names objects of your own that have `state_dict` and `load_state_dict`. They are saved with
        each checkpoint and restored when the iteration starts, and must be the same on all ranks.

        A rank that only samples gets no step. It serves the training ranks here, until their run ends.
        """
        if self._earlier_result:
            return iter(())
        if self._sampling_job:
            return self._sampling_job.steps()
        return self._step_loop.steps({} if state is None else state)

    def rollout(self, rows: Iterable[Any] | None = None) -> Batch:
        """Samples `rollout.samples_per_prompt` responses or episodes for each of the step's prompts.

        Without `rows`, it takes the next `train.prompts_per_step` prompts of `data.train`. `rows` are prompts
        of your own, in any form that the argument `data` takes. They are all sampled to their end, without
        carry-over or group filtering.

        With `rollout.lag`, it returns the batch that an earlier step has sampled and scored, and starts the
        batch of a later step. It then takes no `rows`, and a step may call it only once.
        """
        job = self._rl_job("run.rollout()")
        return job.rollout(None if rows is None else named_rows("run.rollout", rows))

    def next_batch(self) -> Batch:
        """For the supervised methods: returns the next `train.prompts_per_step` rows of `data.train`.

        Each row is a group. A pair has two samples, the chosen answer first. Per-token columns cover only
        the tokens that are trained.
        """
        job = self._job
        if not isinstance(job, SupervisedJob):
            raise UserError("run.next_batch() needs a supervised train.method. In RL, call run.rollout().")
        return job.next_batch()

    def score(self, batch: Batch) -> Tensor:
        """Returns one score per sample, and stores it in the column `scores`.

        Reward functions start while the engine still samples, and this call waits for them. Call it after
        the passes that need no scores, so that those overlap with slow rewards.
        """
        job = self._rl_job("run.score()")
        if not job.has_rewards and job.config.algorithm.advantage != "none":
            raise StepFailed("There is no reward for run.score(): set reward.function or reward.model.")
        with job.phases.enter("reward"):
            self.log(job.sampler.score(batch))
        return batch["scores"]

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to this step's record. A name that is logged several times in a step is averaged."""
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[str(name)] = value if type(value) is int else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise UserError(
                    f"run.log() takes one number for each name, but {name!r} is {value!r}."
                ) from None
        if self.trains:
            self._job.phases.step.log(numbers)

    def timer(self, name: str) -> AbstractContextManager[None]:
        """`with run.timer(name):` logs the time of a block of your own as `timing_s/<name>`."""
        return self._job.components.timer.phase(name) if self.trains else nullcontext()
