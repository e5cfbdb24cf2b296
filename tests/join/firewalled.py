"""Runs a command whose only way out is HTTPS_PROXY, which leads to one unix socket. Start it under `unshare`.

unshare --net --map-root-user python -m tests.join.firewalled SOCKET COMMAND...
"""

import asyncio
import os
import subprocess
import sys

PROXY_PORT = 3128


async def carry(reader, writer):
    try:
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def main(way_out, *command):
    async def connect(reader, writer):
        print("The proxy was asked:", (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[0].decode(), flush=True)
        far_reader, far_writer = await asyncio.open_unix_connection(way_out)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    await asyncio.start_server(connect, "127.0.0.1", PROXY_PORT)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["HTTPS_PROXY"] = f"http://127.0.0.1:{PROXY_PORT}"
    await (await asyncio.create_subprocess_exec(*command, env=environment)).wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
