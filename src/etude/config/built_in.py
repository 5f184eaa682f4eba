"""Maps the names of the built-in rewards, tools and environments to the code that implements them."""

BUILT_IN = {
    "math": "etude.rewards.mathematics:math_answer",
    "exact": "etude.rewards.text:exact",
    "choice": "etude.rewards.text:choice",
    "regex": "etude.rewards.text:Regex",
    "format": "etude.rewards.text:Format",
    "length": "etude.rewards.text:Length",
    "repetition": "etude.rewards.text:Repetition",
    "json_schema": "etude.rewards.json_schema:JsonSchema",
    "tool_call": "etude.rewards.tool_call:tool_call",
    "judge": "etude.rewards.judge:Judge",
    "ranking": "etude.rewards.ranking:Ranking",
    "code": "etude.rewards.code:Code",
    "env": "etude.rewards.text:env",
}
TOOLS = {"calculator": "etude.envs.built_in:calculator", "python": "etude.envs.built_in:python"}
ENVS = {"guessing": "etude.envs.built_in:Guessing", "gymnasium": "etude.envs.base:GymEnv"}
