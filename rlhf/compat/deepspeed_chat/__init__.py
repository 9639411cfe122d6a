"""DeepSpeed-Chat's command line, as a config."""
