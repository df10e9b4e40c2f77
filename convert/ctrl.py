"""Convert CTRL, whose 6.5 GB halve in bfloat16. A `pytorch_model.bin` needs the PyTorch extra.

python convert/ctrl.py Salesforce/ctrl ctrl-jax
"""

import argparse

import jaxformers as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Hugging Face name or a folder")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dtype", default="bfloat16", help="float32, bfloat16, float16, int8 or int4")
arguments = parser.parse_args()

model = jf.load(arguments.source, dtype=arguments.dtype)
tokenizer = jf.load_tokenizer(arguments.source)
jf.save(model, arguments.output, tokenizer=tokenizer)

# CTRL's prompts start with a control code, such as Diet, Books or Wikipedia.
generator = jf.Generator(model, tokenizer=tokenizer)
print(generator.generate("Diet Breakfast", max_new_tokens=16, repetition_penalty=1.2).text)
