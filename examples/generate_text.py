"""Answers a question with a small chat model, whose loop runs in Wick."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import wick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="the most to write; default: %(default)s")
    parser.add_argument("--weights", choices=["int8", "int4"], help="default: float32")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.question, return_tensors="pt")

    start = time.perf_counter()
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(
        **inputs,
        max_new_tokens=arguments.tokens,
        do_sample=False,
        streamer=streamer,
        custom_generate=wick.generate,
        options={"weights": arguments.weights},
    )
    seconds, count = time.perf_counter() - start, tokens.shape[1] - inputs["input_ids"].shape[1]
    compiling = wick.metrics.timers()["compile"]
    print(f"\n{count} tokens in {seconds:.2f} s, of which Wick compiled for {compiling:.2f} s")


if __name__ == "__main__":
    main()
