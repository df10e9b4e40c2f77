"""Turn transformers 4's `flax_model.msgpack` into a folder that transformers 5 reads too. Needs no PyTorch.

python convert/flax_checkpoint.py my-flax-model my-model
"""

import argparse

import numpy as np

import jaxformers as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a folder with config.json and flax_model.msgpack, or a Hugging Face name")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--tokenizer", help="the tokenizer's name or folder, if the source has none")
arguments = parser.parse_args()

model = jf.load(arguments.source)
tokenizer = jf.load_tokenizer(arguments.tokenizer or arguments.source)
jf.export(model, arguments.output, "pytorch", tokenizer=tokenizer)

batch = tokenizer(["The cat sat on the mat."])
np.testing.assert_array_equal(jf.load(arguments.output)(**batch).last_hidden_state, model(**batch).last_hidden_state)
print(f"Wrote {arguments.output}: a {model.config.model_type} model with the head {model.head_name}.")
