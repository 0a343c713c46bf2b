"""A client that episodes share must never record one's replies under another."""

import asyncio
import contextvars
import socket
import threading

import pytest

from llm_envs import AgentEnv, evaluate
from llm_envs.serving import shared_keys
from llm_envs.serving.agents import Endpoint
from tests.llm_envs.serving.clients import Watched, anthropic_client, async_client, openai_client, say

SENDERS = {
    "openai": (openai_client, lambda client, messages: client.responses.create(model="m", input=messages)),
    "anthropic": (
        anthropic_client,
        lambda client, messages: client.messages.create(model="m", messages=messages, max_tokens=9),
    ),
    "urllib": (lambda endpoint: endpoint, say),
}


@pytest.mark.parametrize("winner", [0, -1], ids=["made once", "replaced"])
@pytest.mark.parametrize("library", SENDERS)
def test_a_global_client_stops_the_run(library, winner, qwen):
    def agent(prompt, endpoint):
        clients.append(client := make(endpoint))
        send(client, prompt.messages)  # so that it has a connection to reuse
        both.wait()
        send(clients[winner], prompt.messages)
        both.wait()

    (make, send), clients, both = SENDERS[library], [], threading.Barrier(2, timeout=60)
    try:
        with pytest.raises(RuntimeError, match="another episode's key"):
            evaluate(AgentEnv(["a"], agent), Watched(qwen), group_size=2)
    finally:
        both.abort()


def test_the_agents_sdks_default_client_stops_the_run_unless_agents_take_turns(qwen, monkeypatch):
    import agents

    async def agent(prompt, endpoint):
        agents.set_default_openai_client(async_client(endpoint), use_for_tracing=False)
        await asyncio.sleep(0.2)
        return (await agents.Runner.run(agents.Agent("A", model="m"), prompt.messages)).final_output

    monkeypatch.setattr(agents.models._openai_shared, "_default_openai_client", None)
    with pytest.raises(RuntimeError, match="another episode's key"):
        evaluate(AgentEnv(["a"], agent), Watched(qwen), group_size=2)
    game = AgentEnv(["a"], agent, lambda m, info: m[-1]["content"] == info["agent_result"], max_agents=1)
    assert evaluate(game, Watched(qwen), group_size=2).rows.reward.tolist() == [1, 1]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_episodes_may_share_a_pool_of_connections(stream, qwen):
    async def agent(prompt, endpoint):
        shared.append(shared[0] if shared else async_client(endpoint))
        chat = shared[0].with_options(api_key=endpoint.api_key).chat.completions
        for _ in range(3):
            reply = await chat.create(model="m", messages=prompt.messages, stream=stream)
            if stream:
                async for _ in reply:
                    pass

    shared, policy = [], Watched(qwen)
    batch = evaluate(AgentEnv(list("abcd"), agent), policy, group_size=2)
    assert [len(episode) for episode in batch.episodes()] == [3] * 8 and len(policy.sampled) == 24
    assert all(len(group.rows.prompt_id.unique()) == 1 for group in batch.groups())


@pytest.mark.parametrize("method", ["send", "sendall", "sendmsg"])
def test_each_way_of_sending_is_watched_and_sends_the_same_bytes(method):
    def send(key):
        shared_keys.watch_requests(own)
        data = f"POST /v1/messages HTTP/1.1\r\nx-api-key: {key}\r\n\r\n{quoted}".encode()
        getattr(left, method)(iter([memoryview(data)]) if method == "sendmsg" else bytearray(data))
        assert right.recv(1000) == data

    own, other, quoted = (Endpoint("", "m").api_key for _ in range(3))
    left, right = socket.socketpair()
    with left, right:
        for key in (own, other):
            contextvars.copy_context().run(send, key)
    assert shared_keys._sent_by_others & {own, other, quoted} == {other}
