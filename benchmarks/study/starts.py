"""Teaches each bed's starting model from scratch: a Llama with two layers and about 120,000 parameters."""

import random

import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from forkwise.methods.hints import strategy
from forkwise.rollouts.signals import hindsight

_SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
_STEPS, _BATCH = 2000, 32
_WORD = tokenizers.Regex(r"<[^>]*>| ?[^\s<]+|\s")


def teach(bed, folder):
    """A lesson's given text is masked. It is not `sft`, whose prompts always end in the chat template's own text."""
    rng = random.Random(0)
    tokenizer = _tokenizer(("".join(bed.lesson(rng)) for _ in range(5000)), bed.chat_template)
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        **_SHAPE, **ids, tie_word_embeddings=True, initializer_range=0.08, use_cache=False
    )
    network = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-3, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 50, _STEPS)
    for _ in range(_STEPS):
        tokens, labels = _batch([bed.lesson(rng) for _ in range(_BATCH)], tokenizer)
        network(tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _batch(lessons, tokenizer):
    given, learned = (tokenizer(list(texts)).input_ids for texts in zip(*lessons, strict=True))
    pairs = [(first, [*second, tokenizer.eos_token_id]) for first, second in zip(given, learned, strict=True)]
    tokens = pad_sequence([torch.tensor(first + second) for first, second in pairs], batch_first=True)
    labels = [torch.tensor([-100] * len(first) + second) for first, second in pairs]
    return tokens, pad_sequence(labels, batch_first=True, padding_value=-100)


def _tokenizer(texts, template):
    """Each word is one token, and so is each method's whole instruction."""
    instructions = [hindsight.INSTRUCTION, strategy.INSTRUCTION]
    splitter = tokenizers.pre_tokenizers.Split(_WORD, "isolated")
    texts = (text.removeprefix(instructions[0]).removeprefix(instructions[1]) for text in texts)
    seen = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    words = ["<end>", "<unk>", " ", *sorted(seen - {"<end>"})]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.Fuse()
    backend.add_tokens(instructions)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
