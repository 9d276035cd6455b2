"""The torch engine: continuous batching over a paged KV cache, on an unmodified transformers model.

There are three kinds of forward pass. *Prefill* computes a prompt from its first token. *Extend* appends
known tokens, such as a tool's result, to a cached sequence. *Decode* is the only kind that samples.

engine.py          `TorchEngine`: the weights, and the loop that polls for requests
scheduler.py       which sequences run, wait or are preempted
sequence.py        a sequence, and the prefix that it shares with the other samples of its prompt
kv_cache.py        the pages of keys and values
model_runner.py    one engine step: prefill, extend, decode
decode_runner.py   the inputs and outputs of decode steps, and speculative decoding
ngram_proposer.py  the draft tokens for speculative decoding
graphs.py          CUDA graphs of the decode step
compiled_decode.py the blocks of the decode step, compiled by torch.compile
block_replay.py    on a CPU, calls that compiled code without torch.compile's checks
token_sampler.py   from logits to tokens
forward_mode.py    `ForwardMode`, through which the model's attention layers reach the KV cache
prefill.py         attention for prefill and extend
decode.py          attention for decode, over the index tables of `page_layout.py`
quantized.py       `rollout.quantization`, with `quantized_layers.py` and `quantized_kernels.py`
hf_generate.py     the fallback to transformers' `generate`, for models that cannot use the paged cache
generate_images.py how that fallback passes images to the model
mamba_time_steps.py how that fallback keeps to the limits of Mamba-2's time steps
"""
