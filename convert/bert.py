"""Convert a BERT checkpoint, and check it against PyTorch layer by layer. Needs the PyTorch extra.

python convert/bert.py google-bert/bert-base-uncased bert-jax
"""

import argparse
import sys

import jaxformers as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Hugging Face name or a folder")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dtype", default="float32", help="float32, bfloat16, float16, int8 or int4")
arguments = parser.parse_args()

# The checkpoint's own head comes along. head=None would keep the backbone alone.
model = jf.load(arguments.source, dtype=arguments.dtype)
report = jf.check_parity(model, reference=arguments.source)
print(report)
if not report.passed:
    sys.exit(1)
jf.save(model, arguments.output, tokenizer=jf.load_tokenizer(arguments.source))
