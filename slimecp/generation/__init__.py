"""From prompts to a scored batch. A rollout goes down through these files, and each imports only later ones:

    producer          runs rollouts as far ahead of training as the job allows
    rollouts          runs one at a time with the engines watched, and saves the position in the data
    sources           where a rollout's samples come from: generated, SFT, replayed, or the user's function
    rollout_function  the built-in function, under slime's names
    groups/           fills a batch with groups, at once or from a stream, and judges each
    samples/          generates, scores and checks one sample
    http              sends its requests, and notes the replies in the episode's `ledger`

`conversion` then turns the samples into training sequences, and `reports` into metrics.

Everything below `rollouts` reads its settings from `args` alone, which plugins share and may change.
"""
