"""The model, the text and the loops."""

import itertools
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def pretrained_model(config):
    """Return the whole model, with new adapters."""
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    return _with_adapters(model, config)


def blank_model(config):
    """Return the same model without any weights, which are then never downloaded."""
    architecture = AutoConfig.from_pretrained(config["model"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture, dtype=torch.float32)
        return _with_adapters(model, config)


def _with_adapters(model, config):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=config["rank"]))


def load_data(config, node):
    """Return loaders for training and testing, of a node's `text` file or of Python's manual."""
    if "text" in node:
        text = Path(node["text"]).read_text(encoding="utf-8-sig")
    else:
        text = "".join(sorted(set(topics.values()))[node["partition-id"] :: node["num-partitions"]])
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    size, length = config["batch-size"], config["tokens"]
    if len(tokens) < 2 * size * length:
        raise ValueError(f"The text has {len(tokens)} tokens, and {2 * size * length} are needed.")
    rows = tokens.unfold(0, length, length)
    return DataLoader(rows[size:], size, shuffle=True), DataLoader(rows[:size], size)


def train(model, loader, config, device):
    """Train for `local-steps`, and return the number of samples."""
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), config["learning-rate"], weight_decay=0)
    samples = 0
    for rows in itertools.islice(loader, config["local-steps"]):
        model(input_ids=rows.to(device), labels=rows.to(device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        samples += len(rows)
    return samples


@torch.no_grad()
def test(model, loader, device):
    """Return the mean loss."""
    model.to(device).eval()
    losses = [model(input_ids=rows.to(device), labels=rows.to(device)).loss for rows in loader]
    return torch.stack(losses).mean().item()
