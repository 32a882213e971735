raise ImportError("slime.agent is refused: slimecp has no sandboxes or API adapters", name="slime.agent")
