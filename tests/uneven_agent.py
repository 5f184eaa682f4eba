"""An agent whose episodes have no sequence of tokens, one, or two, by their task."""

import httpx

client = httpx.Client(timeout=None, trust_env=False)


def run(task, endpoint):
    if task.prompt in ("0+1?", "1+2?"):
        raise KeyError("a column")
    url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
    for text in ["a helper"] * task.prompt.startswith("1") + [task.prompt]:
        client.post(url, json={"messages": [{"role": "user", "content": text}]}, headers=headers).raise_for_status()
