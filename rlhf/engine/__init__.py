"""One seam for backward, step, reduce, save and load: plain torch, or DeepSpeed."""
