"""Print the experts that a model picks for some texts, as plugins/cuda/examples/replay_picks.rs reads them.

    python3 tools/record_picks.py ibm-granite/granite-3.1-1b-a400m-instruct TEXT...

The texts are read one after another, as one sequence. Needs torch and transformers.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    args = parser.parse_args()
    text = "\n\n".join(path.read_text(encoding="utf-8") for path in args.texts)
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    used = model.config.num_experts_per_tok
    with torch.no_grad():
        for scores in model(ids, output_router_logits=True, logits_to_keep=1).router_logits:
            print(scores.shape[-1], used, *scores.topk(used).indices.flatten().tolist())


if __name__ == "__main__":
    main()
