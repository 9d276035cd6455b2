"""Supervised runs on tiny models, and the same losses written with plain transformers, one text at a time."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from support.runs import rows_config

PAIRS = [
    {"prompt": "the cat sat on the", "chosen": " mat", "rejected": " moon and sang", "margin": 0.5},
    {"prompt": "the cat sat on the", "chosen": " warm roof", "rejected": " x", "margin": 0.0},
    {"prompt": "1+2=", "chosen": "3", "rejected": "12", "margin": 1.0},
    {"prompt": "a", "chosen": " good day to you", "rejected": " good night", "margin": 0.0},
    {"prompt": "we saw it on", "chosen": " monday", "rejected": " no day at all", "margin": 0.25},
]
COMPLETIONS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]


def supervised_config(method, model, folder, overrides=None, rows=None):
    """One step on all rows, into `folder`/run."""
    rows = rows or (COMPLETIONS if method == "sft" else PAIRS)
    settings = {"train.method": method, "train.steps": 1, "actor.lr": 1e-2}
    return rows_config(model, folder, rows, settings | (overrides or {}))


def saved_tokenizer(path):
    """Reads tokenizer.json as it is. AutoTokenizer would give a tiny Qwen2 rules that lose its spaces."""
    return PreTrainedTokenizerFast.from_pretrained(path)


def answer_log_probs(model, tokenizer, prompt, answer):
    """The log-probs of the answer's tokens and of the stop token."""
    ids = torch.tensor([*tokenizer.encode(prompt + answer), tokenizer.eos_token_id])
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return log_probs[len(tokenizer.encode(prompt)) - 1 :]


def sft_loss(model, tokenizer, config):
    rows = [answer_log_probs(model, tokenizer, row["prompt"], row["completion"]) for row in COMPLETIONS]
    return -torch.cat(rows).mean()


def dpo_loss(model, tokenizer, config):
    reference = AutoModelForCausalLM.from_pretrained(config.kl.reference or config.model.path)
    reference.requires_grad_(False)
    dpo = config.dpo
    losses, chosen_tokens = [], []
    for pair in PAIRS:
        ratios = []
        for answer in (pair["chosen"], pair["rejected"]):
            ours, theirs = (
                answer_log_probs(m, tokenizer, pair["prompt"], answer) for m in (model, reference)
            )
            ratios.append(
                (ours - theirs).mean() if dpo.loss in ("ipo", "sigmoid_norm") else (ours - theirs).sum()
            )
            if answer is pair["chosen"]:
                chosen_tokens.append(ours)
        c, r = ratios
        b, e = dpo.beta, dpo.label_smoothing
        formulas = {
            "sigmoid": -F.logsigmoid(b * (c - r)),
            "sigmoid_norm": -F.logsigmoid(b * (c - r)),
            "hinge": (1 - b * (c - r)).clamp(min=0),
            "ipo": (c - r - 1 / (2 * b)) ** 2,
            "robust": (-(1 - e) * F.logsigmoid(b * (c - r)) + e * F.logsigmoid(b * (r - c))) / (1 - 2 * e),
            "apo_zero": 1 - (b * c).sigmoid() + (b * r).sigmoid(),
        }
        losses.append(formulas[dpo.loss])
    return torch.stack(losses).mean() - dpo.sft_weight * torch.cat(chosen_tokens).mean()


def pair_scores(model, tokenizer):
    """[pairs, 2]. As in TRL, a text ends with the stop token, which is the padding by default."""
    if model.config.pad_token_id is None:
        model.config.pad_token_id = tokenizer.eos_token_id
    texts = [
        pair["prompt"] + pair[side] + tokenizer.eos_token for pair in PAIRS for side in ("chosen", "rejected")
    ]
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits[0] for text in texts]).view(-1, 2)


def reward_model_loss(model, tokenizer, config):
    scores = pair_scores(model, tokenizer)
    return -F.logsigmoid(
        scores[:, 0] - scores[:, 1] - torch.tensor([pair["margin"] for pair in PAIRS])
    ).mean()


def plain_loss_and_gradients(config, path=None):
    method = config.train.method
    kind = AutoModelForSequenceClassification if method == "reward_model" else AutoModelForCausalLM
    model = kind.from_pretrained(path or config.model.path, attn_implementation="eager")
    loss_of = {"sft": sft_loss, "dpo": dpo_loss, "reward_model": reward_model_loss}[method]
    loss = loss_of(model, saved_tokenizer(config.model.path), config)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}
