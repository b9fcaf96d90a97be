"""Joins the checkpoints that the replicas of an FSDP model saved."""

import argparse

from torch_xla.distributed.fsdp import consolidate_sharded_model_checkpoints

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt_prefix", required=True, help="how the files' paths start")
    parser.add_argument("--ckpt_suffix", default="*.pth", help="a pattern for the rest of them")
    parser.add_argument("--save_path", default="", help="by default, the prefix and _consolidated.pth")
    print("Wrote", consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))[1])
