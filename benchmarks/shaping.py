"""A TCP proxy on loopback with the bandwidth and delay of a slow link."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PACKET = 1 << 12


@contextmanager
def shaped(port: int, megabits: float, round_trip: float) -> Iterator[str]:
    """Yield an address that leads to a loopback port, at `megabits` a second each way."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        free_at, on_the_way = 0.0, asyncio.Queue()

        async def deliver() -> None:
            while packet := await on_the_way.get():
                await asyncio.sleep(packet[0] - time.monotonic())
                writer.write(packet[1])
            writer.close()

        delivery = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while data := await reader.read(_PACKET):
                free_at = max(free_at, time.monotonic()) + 8 * len(data) / (megabits * 1e6)
                on_the_way.put_nowait((free_at + round_trip / 2, data))
        on_the_way.put_nowait(None)
        await delivery

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
