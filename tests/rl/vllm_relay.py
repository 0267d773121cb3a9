"""Stands in for `vllm serve`: it notes how it was started, and relays to a real server that is up already."""

import asyncio
import json
import os
import sys
from pathlib import Path

notes = Path(os.environ["RELAY_NOTES"], f"{os.getpid()}.json")
notes.write_text(json.dumps({"words": sys.argv[1:], "variables": list(os.environ)}))


async def copy(reader, writer):
    while data := await reader.read(2**16):
        writer.write(data)
    writer.close()


async def relay(reader, writer):
    upstream = await asyncio.open_connection("127.0.0.1", int(os.environ["RELAY_PORT"]))
    await asyncio.gather(copy(reader, upstream[1]), copy(upstream[0], writer))


async def serve():
    host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
    await (await asyncio.start_server(relay, host, int(port))).serve_forever()


asyncio.run(serve())
