"""A simulated engine that takes time to load: `python -m bench.loading_engine PORT SLOTS SECONDS PACE JOURNAL`.

It adds a line to JOURNAL each time it is started.
"""

import asyncio
import sys

from bench.engine import Engine


async def main(port, slots, seconds, pace, journal):
    with open(journal, "a") as file:
        file.write("start\n")
    await asyncio.sleep(float(seconds))
    engine = Engine(int(slots))
    engine.control(token_seconds=float(pace))
    await engine.listen(int(port))
    await engine.server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
