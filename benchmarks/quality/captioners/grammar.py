"""Outside judges of a caption's English: the Link Grammar parser (Sleator and Temperley 1993), and GPT-2."""

import re
import shutil
import subprocess
import sys

import numpy as np

COMMAND = ["link-parser", "en", "-null=0", "-spell=0", "-graphics=0", "-links=1", "-limit=100"]


def are_whole(captions: list[str]) -> list[bool]:
    """The parser must link every word, and its best parse must have a subject and a verb."""
    if not shutil.which(COMMAND[0]):
        sys.exit("this needs the program link-parser, which Debian has in the package link-grammar")
    written = {text: _written(text) + "\n" for text in captions}
    output = subprocess.run(COMMAND, input="".join(written.values()), capture_output=True, encoding="utf-8", check=True)
    parses = re.split(r"^(?=Found \d+ linkage|No complete linkages)", output.stdout, flags=re.M)[1:]
    parses = [parse for parse in parses if "(0 had no" not in parse and "(0 of" not in parse]
    whole = {text: bool(re.search(r"-S[FXI]*[^A-Z]", parse)) for text, parse in zip(written, parses, strict=True)}
    return [whole[text] for text in captions]


def surprises(captions: list[str]) -> np.ndarray:
    """GPT-2's mean −log probability of each caption's tokens, with its full stop."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (own.from_pretrained("openai-community/gpt2") for own in (AutoTokenizer, AutoModelForCausalLM))
    tokenizer.pad_token, texts, found = tokenizer.bos_token, sorted(set(captions), key=len), {}
    for batch in (texts[start : start + 64] for start in range(0, len(texts), 64)):
        given = tokenizer([tokenizer.bos_token + _written(text) for text in batch], padding=True, return_tensors="pt")
        with torch.no_grad():
            chances = model(**given).logits[:, :-1].log_softmax(-1).gather(2, given.input_ids[:, 1:, None])[..., 0]
        is_token = given.attention_mask[:, 1:]
        found.update(zip(batch, (-(chances * is_token).sum(1) / is_token.sum(1)).tolist(), strict=True))
    return np.array([found[text] for text in captions])


def _written(text: str) -> str:
    return re.sub(r"^\w|\b(mike|jenny)", lambda at: at[0].capitalize(), text) + "."
