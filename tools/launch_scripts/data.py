"""Generates a corpus and small tokenizers in the current folder. It runs with Megatron-LM on the path.

corpus.bin, corpus.idx   token ids that are ordinary words to each of the tokenizers
hub/gpt2                 vocab.json and merges.txt, and also a tokenizer for transformers
hub/bert-large-cased     vocab.txt, and also a tokenizer for transformers; likewise hub/bert-large-uncased
sentencepiece.model
"""

import json
import random
from pathlib import Path

import numpy
import sentencepiece
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers.pre_tokenizers import ByteLevel

WORDS = range(8, 72)  # the lower ids are special tokens
DOCUMENTS = 12_000  # upstream's splits give validation as few as 9 in 100,000


def write_corpus() -> None:
    """A few words are far commoner than the rest, which a model learns in its first steps at any learning rate."""
    draws, weights = random.Random(0), [rank**-2.0 for rank in range(1, len(WORDS) + 1)]
    builder = IndexedDatasetBuilder("corpus.bin", dtype=numpy.uint16)
    for _ in range(DOCUMENTS):
        lengths = [draws.randint(4, 12) for _ in range(draws.randint(3, 5))]
        builder.add_document(draws.choices(WORDS, weights, k=sum(lengths)), lengths)
    builder.finalize("corpus.idx")


def write_tokenizer(name: str, kind: str, files: dict[str, str]) -> None:
    folder = Path("hub", name)
    folder.mkdir(parents=True)
    for file, text in {**files, "tokenizer_config.json": json.dumps({"tokenizer_class": kind})}.items():
        (folder / file).write_text(text)


def main() -> None:
    write_corpus()
    fill_in = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]
    tokens = ["<|endoftext|>", *fill_in, *sorted(ByteLevel.alphabet())]
    vocabulary = json.dumps({token: number for number, token in enumerate(tokens)})
    write_tokenizer("gpt2", "GPT2Tokenizer", {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\n"})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, 128))]
    for name in ("bert-large-cased", "bert-large-uncased"):
        write_tokenizer(name, "BertTokenizer", {"vocab.txt": "\n".join(tokens) + "\n"})
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(map(chr, range(33, 127)))]), model_prefix="sentencepiece", model_type="char"
    )


if __name__ == "__main__":
    main()
