"""One connection's protocol, on a transport that only takes notes."""

import asyncio
from unittest.mock import Mock

import uvicorn
from uvicorn.server import ServerState

from shoal.serve.http.connection import Connection, Outbox

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)


def test_a_reply_is_one_write_and_only_an_idle_connection_is_closed():
    async def application(scope, receive, send):
        await asyncio.sleep(0.02 if transport.write.called else 0)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"whole"})

    async def converse():
        config = uvicorn.Config(application, log_config=None, ws="none", timeout_keep_alive=0.01)
        connection = Connection(Outbox(), config=config, server_state=ServerState(), app_state={})
        transport.write.side_effect = lambda _: next(asking, None)
        asking = map(connection.data_received, [REQUEST])
        connection.connection_made(transport)
        connection.data_received(REQUEST)
        await until(lambda: transport.close.called)

    transport = Mock(is_closing=lambda: transport.close.called, get_extra_info=lambda *_: None)
    asyncio.run(converse())
    assert [b"whole" in call.args[0] for call in transport.write.call_args_list] == [True, True]
