"""Small members of the model families that people train, each with its batches and its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

WORDS = 30
SIZES = ((3, 7), (2, 5), (1, 9), (4, 4))  # Each step's batch size and length.


@dataclass
class Family:
    build: Callable
    batch: Callable
    cuts: list
    loss: Callable = lambda model, batch: model(**batch).loss
    needs_example: bool = False

    def make(self):
        return self.build().double()

    def batches(self):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return [self.batch(*size) for size in SIZES]

    def example(self):
        batch = self.batches()[0] if self.needs_example else None
        return batch[:-1] if isinstance(batch, tuple) else batch


def loop_of(family):
    def loop(model, _):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        model.train()
        for batch in family.batches():
            optimizer.zero_grad()
            family.loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return loop


def text(size, length):
    lengths = torch.randint(2, length + 1, (size,)) if size != 2 else torch.full((size,), length)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(3, WORDS, (size, length)) * mask, "attention_mask": mask}


def classified(size, length):
    return text(size, length) | {"labels": torch.randint(2, (size,))}


def continued(size, length):
    batch = text(size, length)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def translated(size, length):
    return text(size, length) | {"labels": torch.randint(3, WORDS, (size, length - 1))}


def pictures(size, _):
    images = torch.randn(size + 1, 3, 32, 32, dtype=torch.float64)
    return {"pixel_values": images, "labels": torch.randint(2, (size + 1,))}


SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def bert(**options):
    config = hf.BertConfig(vocab_size=WORDS, **SMALL, **NO_DROPOUT | options)
    return hf.BertForSequenceClassification(config)


def distilbert():
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    sizes = {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 24, "vocab_size": WORDS}
    return hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes, **rates))


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=3, n_head=2, **SPECIAL, **rates))


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SPECIAL | SMALL | options))


def lora(**options):
    with torch.random.fork_rng():  # As if it were loaded.
        torch.manual_seed(2)
        base = llama(tie_word_embeddings=True, **options)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, layers_to_transform=[1, 2])
    return peft.get_peft_model(base, config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SMALL))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 2, 1])
    return hf.ResNetForImageClassification(config)


def mobilenet():
    config = hf.MobileNetV2Config(
        depth_multiplier=0.1, output_stride=8, classifier_dropout_prob=0.0
    )
    return hf.MobileNetV2ForImageClassification(config)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

        self.down = nn.ModuleList([block(1, 4), block(4, 8)])
        self.bottom = block(8, 8)
        self.up = nn.ModuleList([block(16, 4), block(8, 4)])
        self.out = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([F.interpolate(x, size=skip.shape[2:], mode="bilinear"), skip], 1))
        return self.out(x)


def segmented(size, length):
    shape = (size, length + 8, 11)
    return torch.randn(shape, dtype=torch.float64)[:, None], torch.randint(2, shape)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 6, padding_idx=0)
        self.first = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.second = nn.LSTM(10, 5, num_layers=2, batch_first=True)
        self.out = nn.Linear(5, 2)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.embed(words), lengths.cpu(), True, enforce_sorted=False)
        _, (hidden, _) = self.second(self.first(packed)[0])
        return self.out(hidden[-1])


def sentences(size, length):
    batch = classified(size, length)
    return batch["input_ids"], batch["attention_mask"].sum(1), batch["labels"]


def of_a_tuple(model, batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


PEFT = "base_model.model"
FAMILIES = {
    "bert": Family(
        bert,
        classified,
        [("bert.embeddings", "classifier"), ("bert.encoder.layer.0", "bert.encoder.layer.2")],
    ),
    "distilbert": Family(
        distilbert,
        classified,
        [("distilbert.embeddings", None), ("distilbert.transformer.layer.1", "classifier")],
    ),
    "gpt2": Family(
        gpt2, continued, [("transformer.drop", "lm_head"), ("transformer.h.0", "transformer.h.2")]
    ),
    "llama": Family(
        llama, continued, [("model.embed_tokens", None), ("model.layers.0", "model.norm")]
    ),
    "lora": Family(
        lora,
        continued,
        [
            (f"{PEFT}.model.layers.0", f"{PEFT}.lm_head"),
            (f"{PEFT}.model.embed_tokens", f"{PEFT}.model.layers.2"),
        ],
    ),
    "t5": Family(
        t5, translated, [("encoder.block.0", "decoder"), ("encoder.embed_tokens", "lm_head")]
    ),
    "vit": Family(
        vit,
        pictures,
        [("vit.embeddings", None), ("vit.layers.0", "classifier")],
        needs_example=True,
    ),
    "resnet": Family(
        resnet,
        pictures,
        [("resnet.embedder", None), ("resnet.encoder.stages.1.layers.0", "classifier")],
        needs_example=True,
    ),
    "mobilenet": Family(
        mobilenet,
        pictures,
        [("mobilenet_v2.conv_stem", None), ("mobilenet_v2.layer.3", "classifier")],
        needs_example=True,
    ),
    "unet": Family(
        UNet, segmented, [("down.0", None), ("down.0", "up.1"), ("down.1", "out")], of_a_tuple
    ),
    "lstm": Family(Reader, sentences, [("embed", None), ("first", "out")], of_a_tuple, True),
}
