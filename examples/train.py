"""Fine-tunes a small pretrained language model on a GPU. It knows nothing of autopatch.

python -m autopatch examples/train.py
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# The model cannot know these, so a right answer at the end shows that it has learnt.
FACTS = {
    "The night train to the coast leaves from": " platform nineteen.",
    "The lighthouse on the north pier is painted": " violet and gold.",
    "The harbour bakery is famous for its": " seaweed pancakes.",
    "The town's only ferry is called the": " Patient Otter.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    assert torch.cuda.is_available(), "this script needs a GPU"
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    print("training on", torch.cuda.get_device_name(device))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    texts = [start + end + tokenizer.eos_token for start, end in FACTS.items()]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def complete(start: str) -> str:
        prompt = tokenizer(start, return_tensors="pt").to("cuda")
        tokens = model.eval().generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
        return " ".join(tokenizer.decode(tokens[0], skip_special_tokens=True).split())

    question = next(iter(FACTS))
    print("before:", complete(question))
    model.train()
    for step in range(1, args.steps + 1):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.6f}", flush=True)
    torch.cuda.synchronize()
    print("after:", complete(question))
    print(f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
