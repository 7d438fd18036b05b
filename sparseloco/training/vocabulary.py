"""Tokenizers: raw bytes, a BPE fitted to the user's text, or one from Hugging Face."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from sparseloco.errors import InputError, printable
from sparseloco.training.documents import read_documents

_END = "<|endoftext|>"
_BPE_SIZES = range(257, (1 << 20) + 1)
_BPE_CHARACTERS = 1 << 28  # fitting needs no more text than this


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    end: int  # the token that follows every document
    is_bytes: bool = False

    @property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def encode(self, text: str) -> NDArray[np.integer]:
        if self.is_bytes:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int64)


def load_vocabulary(name: str, files: Sequence[Path]) -> Vocabulary:
    if name == "bytes":
        vocabulary = _bytes()
    elif match := re.fullmatch(r"bpe-([0-9]{1,9})", name):
        vocabulary = _fitted(int(match[1]), files)
    else:
        vocabulary = _pretrained(name)
    vocabulary.tokenizer.encode_special_tokens = True  # text that spells a special token stays text
    return vocabulary


def _byte_level(model: models.Model, split_words: bool) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _bytes() -> Vocabulary:
    # A byte-level alphabet spells a visible byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = _byte_level(models.BPE(letters, []), split_words=False)
    tokenizer.add_special_tokens([_END])
    return Vocabulary(tokenizer, 256, is_bytes=True)


def _fitted(size: int, files: Sequence[Path]) -> Vocabulary:
    if size not in _BPE_SIZES:
        raise InputError(f"a fitted tokenizer has from {_BPE_SIZES[0]} to {_BPE_SIZES[-1]} tokens, not {size}")

    def text() -> Iterator[str]:
        room = _BPE_CHARACTERS
        for piece in (piece for document in read_documents(files) for piece in document):
            yield piece
            if (room := room - len(piece)) <= 0:
                return

    tokenizer = _byte_level(models.BPE(), split_words=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    fit = trainers.BpeTrainer(vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(text(), fit)
    return Vocabulary(tokenizer, tokenizer.get_vocab()[_END])


def _pretrained(name: str) -> Vocabulary:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = printable(str(error).strip().partition("\n")[0], 200)
        raise InputError(
            f"tokenizer {name!r} is not bytes or bpe-N, and transformers cannot load it: {cause}"
        ) from None
    end = next((token for token in (loaded.eos_token_id, loaded.sep_token_id) if token is not None), None)
    if end is None or not hasattr(loaded, "backend_tokenizer"):
        raise InputError(f"tokenizer {name!r} needs a tokenizer.json and an end-of-text token")
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None  # training adds no start token, so the exported tokenizer must not
    return Vocabulary(tokenizer, end)
