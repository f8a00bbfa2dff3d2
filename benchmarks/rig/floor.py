"""The floor: a bare aiohttp and uvloop relay that records nothing. Takes PORT UPSTREAM."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

_OWN_HOP = ("host", "connection", "transfer-encoding")


async def main(port: int, upstream: str) -> None:
    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _OWN_HOP}
        url, body = upstream + request.path_qs.removeprefix("/v1"), await request.read()
        async with session.request(request.method, url, headers=headers, data=body) as answer:
            headers = {name: value for name, value in answer.headers.items() if name.lower() not in _OWN_HOP}
            if answer.content_length is not None:
                return web.Response(status=answer.status, headers=headers, body=await answer.read())
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), auto_decompress=False
    ) as session:
        runner = web.ServerRunner(web.Server(relay, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2]))
