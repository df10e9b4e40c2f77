"""Convert a live PyTorch GPT-2, as at the end of a training script. Needs the PyTorch extra.

python convert/gpt2.py openai-community/gpt2 gpt2-jax
"""

import argparse

import numpy as np
import torch
import transformers

import jaxformers as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Hugging Face name or a folder")
parser.add_argument("output", help="the folder to write")
arguments = parser.parse_args()

original = transformers.GPT2LMHeadModel.from_pretrained(arguments.source, dtype=torch.float32).eval()
model = jf.from_torch(original)
tokenizer = jf.load_tokenizer(arguments.source)

ids = np.array([tokenizer.encode("The meaning of life is")])
with torch.no_grad():
    expected = original(torch.tensor(ids)).logits.numpy()
np.testing.assert_allclose(model(ids).logits, expected, rtol=0, atol=1e-3)

jf.save(model, arguments.output, tokenizer=tokenizer)
print(f"Wrote {arguments.output}. Its logits are within 1e-3 of PyTorch's.")
