"""What happens around a training loop: start-up, the end of each step, stopping and failures.

A `TrainingJob` (job.py) is either an `RLJob` or a `SupervisedJob`. It starts the components (startup.py) and
wraps the models for the loop (roles.py). `StepLoop` (steps.py) runs between the steps, and failures.py runs
if the loop ends early. A run *stops* if a signal asks it to, and *halts* if it finds that training has gone
wrong. Both save a checkpoint and export no model.

An RL run gets its batches from a `Sampler` (sampler.py), and with `rollout.lag` through a queue
(rollout_queue.py). With `rollout.ranks`, the training ranks run a `SplitJob` (split_job.py), whose sampler
(remote_sampler.py) sends commands to the `SamplingJob` (sampling_job.py) on the other ranks.
"""
