# For --custom-config-path: each key becomes an attribute of the `args` that plugins get.

# rollout/tool_use.py; rollout/agent.py reads the first
max_turns: 8
# What follows the model's <|im_end|> when it has called tools, in Qwen's chat format.
tool_turn: "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
tool_result: "<tool_response>\n{}\n</tool_response>"

# rollout/group_reward.py
length_penalty: 0.2

# rollout/filters.py
max_truncated_share: 0.5
min_reward_spread: 0.05
