"""Ranks sentences by how near their meaning is to a query's, with embeddings from Wick's device."""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer

import wick

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The night train to Vienna leaves from platform nine.",
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "A wick draws melted wax up to the flame.",
    "Rain is expected.",
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How does a candle keep burning?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    device = wick.device()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).to(device)

    def embed(text: str) -> torch.Tensor:
        """There is no padding: a new length costs Wick a few milliseconds, once."""
        states = model(**tokenizer(text, truncation=True, return_tensors="pt").to(device)).last_hidden_state
        return torch.nn.functional.normalize(states[0].mean(0), dim=0).cpu()

    query = embed(arguments.query)
    for score, text in sorted(
        ((float(embed(text) @ query), text) for text in arguments.sentences), reverse=True
    ):
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    main()
