"""Streams completions from a server on this machine, and notes when each piece was read.

Takes the port and the number of clients as arguments, and the requests' bodies on standard input.
"""

import asyncio
import json
import sys
from time import monotonic

import aiohttp

from profiling.probe import Json


async def send_all(port: int, concurrency: int, bodies: list[Json]) -> list[Json]:
    times: list[Json] = [{"reads": []} for _ in bodies]
    waiting, url = iter(enumerate(bodies)), f"http://127.0.0.1:{port}/v1/completions"

    async def client(http: aiohttp.ClientSession) -> None:
        for index, body in waiting:
            times[index]["sent"] = monotonic()
            async with http.post(url, json=body, headers={"X-Request-Id": str(index)}) as response:
                response.raise_for_status()
                async for _ in response.content.iter_any():
                    times[index]["reads"].append(monotonic())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(client(http) for _ in range(concurrency)))
    return times


if __name__ == "__main__":
    port, concurrency = map(int, sys.argv[1:])
    json.dump(asyncio.run(send_all(port, concurrency, json.load(sys.stdin))), sys.stdout)
