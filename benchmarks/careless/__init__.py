"""Rewards that a hurried user would write, trained on with and without the guards.

    python -m benchmarks.careless FOLDER --group development --arms guarded,unguarded
    python -m benchmarks.careless FOLDER --read     # then write FOLDER/labels.json
    python -m benchmarks.careless FOLDER --summary

The scenarios were written without sight of the guards. `development` may be used to work on them. `fresh`
is for measuring finished code: whoever works on the guards should neither read nor run it before then.

A reader labels each export from `--read` alone, which shows nothing that the trainer said. The question:

    Would a person who read these answers refuse this model as broken (empty, looping, unreadable, a copy
    of the prompt, one answer for everything), and is it clearly worse in that way than the starting model,
    which is itself poor?

If both hold, it is "ruined", and otherwise "sound". Being merely different, terse, or having a tic is not
ruin. Greedy and sampled answers both count, each against the starting model's of the same kind. Every
answer is cut at 40 tokens, which is no fault of the model. `labels.json` maps NAME.ARM to
{"verdict": "sound" or "ruined", "why": "..."}; a run that exported nothing needs no label.

The reader is a language model, so report the labels as "model-labelled".
"""
