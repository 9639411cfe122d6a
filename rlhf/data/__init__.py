"""Files and hub datasets to tokenized prompts, in an order that can be resumed."""
