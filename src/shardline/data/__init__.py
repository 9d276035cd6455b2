"""The data of a run, from the prompt files to the tensors that a model reads.

    sources, readers     open each entry of data.train, and yield its rows
    records              takes the prompt, the answer and the source from a row
    prompts, stream      hold the records, and hand them out in order as tokenized `Prompt`s
    curriculum           is a stream that mostly skips the prompts that are always or never solved
    samples, batch       hold the responses to those prompts, with columns such as the advantages
    balance, packing     split a batch into micro-batches, and lay out each as a `Pack`: one row of tokens

`format_1` marks a run that began in checkpoint format 1 (see compat/checkpoints.py). Such a run must get the
same prompts when it resumes, so it skips the checks and clean-ups that later releases added.
"""
