"""Convert a model in several sizes, and name the smallest whose loss is under a limit. `--push` publishes that one.

    python examples/choose_a_size.py HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.1

Measuring the loss needs the `calibrate` extra. In a notebook, end a cell with a result to see it as a table.
"""

import argparse
import sys

import hubquant

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="a folder or a Hub id")
parser.add_argument("--presets", default="3bit,4bit,6bit", help="the sizes to try, with commas between them")
parser.add_argument("--max-kl", type=float, default=0.1, help="the highest KL divergence from the source to accept")
parser.add_argument("--push", action="store_true", help="publish the chosen size, in a private repo")
arguments = parser.parse_args()
presets = arguments.presets.split(",")

# A plan reads only the tensors' headers, so it is quick for a model of any size.
for plan in hubquant.plan(arguments.source, preset=presets).plans:
    print(plan)

# All sizes share one reading of the source. A second run skips the sizes that are finished.
ladder = hubquant.convert(arguments.source, preset=presets, eval=True, samples=8, progress=True)
for conversion in ladder.conversions:
    print(conversion)

good = [each for each in ladder.conversions if each.evaluation.kl <= arguments.max_kl]
if not good:
    sys.exit(f"No size has a KL divergence of at most {arguments.max_kl}. Add a larger one to --presets.")
smallest = min(good, key=lambda conversion: conversion.plan.weight_bytes)
print(f"The smallest that is good enough: {smallest.output}")

if arguments.push:
    pushed = hubquant.push(smallest.output, private=True, progress=True)  # `token=` would choose another account.
    print(f"Published {pushed[-1].url}")
