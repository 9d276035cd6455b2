"""`--restart`: moves a run folder aside, but only once for each command that the user gives.

torchrun and Slurm may start one command many times, always with the same arguments. Only the first start
may move the folder, and every later start has to resume the new run. Their restart counters cannot tell
whether the folder has been moved: the first start may have failed before it got that far, and a node that
joins late counts from 0.

So the new folder's `launch.json` records the *launchers* that started the command. A launcher is one node's
torchrun process (its "elastic agent"), or the value of `SHARDLINE_LAUNCH_ID`. For example:

    Event                        launch.json lists            What happens
    torchrun ... --restart       no current launcher          Move the folder, and write the file.
    torchrun retries             a current launcher           Resume, and add new launchers to the file.
    The user runs it again       only the old launchers       Move the folder, and write the file.

A Slurm requeue starts new torchrun processes, so it is recognised by its job id and requeue count instead.
`plan_restart` makes the decision early in the start-up. `RunFolder` calls `move_run_aside` later, once the
config, the data and the user's functions have been checked.
"""

import json
import logging
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from shardline.checkpoint import archive
from shardline.checkpoint.lock import LOCK_FILE, RunLock
from shardline.config.paths import FUNCTION_KEYS, PATH_KEYS, VERL_TOOL_SUFFIXES
from shardline.config.schema import Config
from shardline.config.syntax import FILES_READ
from shardline.errors import UserError
from shardline.runtime.agreement import run_on_all_ranks, run_on_rank0

LAUNCH_FILE = "launch.json"
LAUNCH_VARIABLE = "SHARDLINE_LAUNCH_ID"  # Other schedulers can name a launch with it.
_INTERPRETER_ID = uuid.uuid4().hex  # A process id alone may be used again, above all in containers.

log = logging.getLogger("shardline")


@dataclass(frozen=True)
class Launch:
    """Identifies one start of a command. `launch.json` stores these fields under the same names."""

    process: str  # A unique id of rank 0's process.
    launchers: list[str] = field(default_factory=list)  # Those of all nodes.
    slurm_job: str | None = None  # The cluster's name and the job's id.
    slurm_requeues: int = 0

    def continues(self, earlier: "Launch") -> bool:
        """Whether this start is an automatic retry of the command that `earlier` started."""
        if self.process == earlier.process:
            return False  # A script or a notebook has passed restart=True a second time.
        if not set(self.launchers).isdisjoint(earlier.launchers):
            return True
        # One Slurm job may hold many commands, as an interactive one does. Only a requeue repeats them.
        same_job = self.slurm_job is not None and self.slurm_job == earlier.slurm_job
        return same_job and self.slurm_requeues > earlier.slurm_requeues


@dataclass(frozen=True)
class Restart:
    """What `--restart` means for this start of the command."""

    launch: Launch
    starts_anew: bool  # False in a retry, if an earlier start has already moved the old run aside.

    def record(self, folder: Path) -> None:
        """Writes `launch.json`, by which a retry knows that it must resume."""
        partial = folder / f"{LAUNCH_FILE}{archive.PARTIAL}"
        partial.write_text(json.dumps(asdict(self.launch), indent=1) + "\n")
        archive.publish(partial, folder / LAUNCH_FILE)


def plan_restart(folder: Path) -> Restart:
    """Decides whether to start anew. It changes no file. All ranks of the job must call it."""
    launchers = sorted(set().union(*run_on_all_ranks(_own_launchers)))
    return run_on_rank0(lambda: _compare_with_record(_current_launch(launchers), folder))


def _compare_with_record(launch: Launch, folder: Path) -> Restart:
    try:
        earlier = Launch(**json.loads((folder / LAUNCH_FILE).read_text()))
    except (OSError, ValueError, TypeError):
        return Restart(launch, starts_anew=True)
    if not launch.continues(earlier):
        return Restart(launch, starts_anew=True)
    log.info("This job has already restarted the run in %s, so it continues that run.", folder)
    launchers = sorted({*launch.launchers, *earlier.launchers})
    return Restart(replace(launch, launchers=launchers), starts_anew=False)


def _current_launch(launchers: list[str]) -> Launch:
    job_id = os.environ.get("SLURM_JOB_ID")
    return Launch(
        process=f"{_INTERPRETER_ID} {os.getpid()}",
        launchers=launchers,
        slurm_job=f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{job_id}" if job_id else None,
        slurm_requeues=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
    )


def _own_launchers() -> set[str]:
    """Returns ids for this rank's launchers. They stay the same when a launcher starts the rank again."""
    launchers = set()
    if os.environ.get(LAUNCH_VARIABLE):
        launchers.add(os.environ[LAUNCH_VARIABLE])
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun's run id is often the same for all jobs, but each torchrun process has a log folder with a
        # random name. The error file is <log folder>/attempt_<n>/<local rank>/error.json.
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
        torchrun_id = Path(error_file).parent.parent.parent if error_file else f"process {os.getppid()}"
        launchers.add(f"torchrun on {socket.gethostname()}: {torchrun_id}")
    return launchers


def move_run_aside(config: Config) -> None:
    """Renames the run folder, and makes an empty one. A folder that no run has written stays as it is.

    One rename moves everything, so a kill leaves the old run whole under one of its two names.
    """
    # If output.dir is a link, its target moves, so that the new run is on the same disk as the old one.
    folder = Path(config.output.dir).resolve()
    remedy = "Nothing was moved. To start a new run, change output.dir."
    if archive.saved_steps(folder) or (folder / LOCK_FILE).exists():
        _check_folder_can_move(folder, config)
        lock = RunLock(folder)
        lock.refuse_if_held_by_this_process()
        destination = archive.unused_path(f"{folder}.earlier")
        try:
            with archive.writing(f"{destination}, to which --restart moves the old run", remedy):
                lock.acquire()  # This refuses the folder of a live run.
                folder.rename(destination)
        finally:
            lock.release()
        log.info("The run starts again from step 1. The earlier run is now in %s.", destination)
    with archive.writing(f"the run folder {folder} (output.dir)"):
        folder.mkdir(parents=True, exist_ok=True)


def _check_folder_can_move(folder: Path, config: Config) -> None:
    """Refuses to move anything that this command needs, now or when a launcher starts it again."""
    refusal = f"--restart cannot move {folder} aside, because"
    if Path.cwd().is_relative_to(folder):
        raise UserError(f"{refusal} it holds the working directory. Change output.dir to start a new run.")
    nested_lock = next(folder.glob(f"*/{LOCK_FILE}"), None)
    if nested_lock:
        raise UserError(f"{refusal} it holds another run, {nested_lock.parent}. Change output.dir.")

    # Either path may go through a symbolic link, so they are compared both as written and resolved.
    folder_forms = (folder, os.path.abspath(config.output.dir))
    for description, path in _inputs(folder, config):
        path_forms = (Path(os.path.abspath(path)), Path(os.path.realpath(path)))
        if any(form.is_relative_to(folder_form) for form in path_forms for folder_form in folder_forms):
            raise UserError(
                f"{refusal} this run needs {path} ({description}), which lies inside it. "
                "Move that out of the folder, or change output.dir to start a new run."
            )


def _inputs(folder: Path, config: Config) -> Iterator[tuple[str, str]]:
    """Yields a description and a path for everything that the command reads."""
    for key in PATH_KEYS:
        for path in _strings_of_setting(config, key):
            yield key, path
    # These settings also take built-in names such as `ppo`, and the run folder may have the same name.
    for key in FUNCTION_KEYS:
        for spec in _strings_of_setting(config, key):
            source = spec.rpartition(":")[0]
            if source.endswith(".py"):
                yield key, source
            elif spec.endswith(VERL_TOOL_SUFFIXES):
                yield key, spec
    if config.data.template.endswith(".jinja"):
        yield "data.template", config.data.template
    for file in FILES_READ:
        # The new run writes its own config.yaml, so the command will find that file again.
        if file.exists() and file.resolve() != folder / "config.yaml":
            yield "a config file", str(file)
    file_by_folder = {}  # A rank has thousands of modules, so only one in each folder is checked.
    for module in list(sys.modules.values()):
        file_name = getattr(module, "__dict__", {}).get("__file__")  # A lazy module must not be imported.
        if isinstance(file_name, str) and os.path.exists(file_name):
            file_by_folder[os.path.dirname(file_name)] = file_name
    for file_name in file_by_folder.values():
        yield "Python code", file_name


def _strings_of_setting(config: Config, key: str) -> list[str]:
    """Returns the strings in a setting, which may be unset, one string, a list or a mapping."""
    value = attrgetter(key)(config) or ()
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [item for item in items if isinstance(item, str)]
