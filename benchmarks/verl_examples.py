"""How many of verl's example scripts load here, of those for its PPO trainer and for its SFT trainer.

    python benchmarks/verl_examples.py PATH_TO_VERL

Each script runs under bash in an empty folder, without any program but `date`, `dirname` and `basename`. A
stand-in for Python records the trainer's arguments.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shardline.config.load import load_config
from shardline.errors import UserError

# What some scripts ask their user to set.
ASKED_FOR = {"DEVICE": "gpu", "INFER_BACKEND": "vllm", "HDFS_ROOT": "data", "RAY_DATA_HOME": "data"}
ASKED_FOR |= {"KIMI_K2_6_MODEL_PATH": "model", "LORA_ADAPTER_PATH": "adapter", "DATA_ROOT": "data"}
# The SFT scripts take the number of GPUs and a folder.
TRAINER_ARGUMENTS = {"verl.trainer.main_ppo": [], "verl.trainer.sft_trainer": ["8", "out"]}
STAND_IN = """
ulimit() { :; }
tee() { while read -r _; do :; done; }
command_not_found_handle() {
    case " $* " in *verl.trainer.main_ppo* | *verl.trainer.sft_trainer*)
        printf '%s\\0' "$@" >"$HOME/arguments" ;; esac
}
"""


def arguments_of(script: Path, trainer: str) -> list[str] | None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stand_in").write_text(STAND_IN)
        for program in ("date", "dirname", "basename"):
            (folder / program).symlink_to(shutil.which(program))
        environment = {"PATH": name, "HOME": name, "BASH_ENV": f"{name}/stand_in"} | ASKED_FOR
        subprocess.run(
            [shutil.which("bash"), script, *TRAINER_ARGUMENTS[trainer]],
            cwd=name,
            env=environment,
            capture_output=True,
            timeout=60,
        )
        if not (folder / "arguments").exists():
            return None
        words = (folder / "arguments").read_text().split("\0")[:-1]
    start = next(at for at, word in enumerate(words) if word.startswith(trainer))
    return [word for word in words[start + 1 :] if "=" in word and not word.startswith("--")]


def problems_of(script: Path, trainer: str) -> list[str]:
    arguments = arguments_of(script, trainer)
    if arguments is None:
        return ["the script ends before it starts the trainer"]
    try:
        load_config(None, arguments)
    except UserError as error:
        return str(error).splitlines()
    return []


def main() -> None:
    logging.disable()
    examples = Path(sys.argv[1]).resolve() / "examples"
    for trainer in TRAINER_ARGUMENTS:
        scripts = [path for path in sorted(examples.rglob("*.sh")) if trainer in path.read_text()]
        problems = {script: problems_of(script, trainer) for script in scripts}
        for script, lines in problems.items():
            if lines:
                print(os.path.relpath(script, examples), *lines, sep="\n    ")
        print(f"{sum(not lines for lines in problems.values())} of {len(scripts)} load for {trainer}.")


if __name__ == "__main__":
    main()
